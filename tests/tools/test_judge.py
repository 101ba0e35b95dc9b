"""The judge of the demo's pictures, on drawings whose truth is known."""

import random

import demo_world as world
import pytest
from demo_judge import place_of, shows_cone, shows_second_subject, shows_style, shows_subject
from demo_motion import distance_moved, has_subject


def test_the_judge_knows_the_subject_and_the_place():
    rng = random.Random(0)
    for place in list(world.PLACES) * 60:
        subject, other = (world.draw(thing, place, rng)[0] for thing in (world.SUBJECT, world.random_thing(rng)))
        assert shows_subject(subject) and not shows_subject(other)
        second = world.draw(world.SECOND_SUBJECT, place, rng)[0]
        assert shows_second_subject(second) and not shows_subject(second)
        assert not shows_second_subject(subject) and not shows_second_subject(other)
        assert place_of(subject) == place_of(other) == place


def test_the_judge_knows_the_style_and_a_cone_in_it():
    rng = random.Random(0)
    for shape in world.SHAPES * 30:
        thing = world.Thing(shape, "red", None, "red")
        outlined = world.draw_outlined(thing, "on the grass", rng, world.SIZE)
        assert shows_style(outlined) and not shows_style(world.draw(thing, "on the grass", rng)[0])
        assert shows_cone(outlined) == (shape == "cone")


def test_the_judge_measures_how_far_an_object_moves(monkeypatch):
    rng = random.Random(0)
    for travel in (0.0, 0.125, 0.25):
        monkeypatch.setattr(world, "TRAVEL", (travel, travel))
        clips = [world.draw_clip(world.SUBJECT, place, rng) for place in list(world.PLACES) * 4]
        assert [distance_moved(clip) for clip in clips] == pytest.approx([travel * world.SIZE] * 20, abs=0.7)
        assert all(map(has_subject, clips))
    assert not has_subject(world.draw_clip(world.random_thing(rng), "at night", rng))
