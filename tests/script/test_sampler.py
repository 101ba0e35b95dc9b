"""Properties of the stream of examples and of the buckets."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import PROMPT, batches_of, data_options, options, trainer

from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.data.training_set import TrainingSet
from dreambooth_tools.data.views import make_buckets, nearest_bucket
from dreambooth_tools.training.schedules import Plan, ScheduleOptions

sizes = st.tuples(st.integers(1, 9000), st.integers(1, 9000))
seeds = st.integers(0, 2**32)
BUCKETS = [(32, 32), (24, 48), (48, 24)]


CLASS = Subject("a photo of ball")
SUBJECT = Subject("a photo of sks ball", classes=(CLASS,))


def photos_of(shapes, subject=SUBJECT):
    return [Photo(str(index), size=size, subject=subject) for index, size in enumerate(shapes)]


def dataset(photos, flags, buckets=BUCKETS[:1], classes=()):
    return trainer.DreamBoothDataset(options(flags), photos, list(classes), buckets)


def stream(data, steps, position=0):
    return [example for batch in batches_of(data, steps, position) for example in batch]


@given(count=st.integers(1, 9), repeats=st.integers(1, 3), batch=st.integers(1, 5), seed=seeds)
def test_each_epoch_shows_each_photo_as_often_as_it_repeats(count, repeats, batch, seed):
    photos = photos_of([(40, 50)] * count)
    examples = stream(dataset(photos, f"--repeats {repeats} --train_batch_size {batch} --seed {seed}"), 60)
    for epoch in range(2):
        part = examples[epoch * count * repeats :][: count * repeats]
        assert Counter(example.view.photo for example in part) == dict.fromkeys(photos, repeats)


@given(shapes=st.lists(sizes, min_size=1, max_size=7), seed=seeds, start=st.integers(0, 9))
def test_the_stream_does_not_depend_on_how_it_is_cut(shapes, seed, start):
    photos, classes = photos_of(shapes), photos_of([(32, 32)] * 3, CLASS)
    flags = f"--seed {seed} --random_flip --caption_dropout 0.5 --train_batch_size "
    whole = stream(dataset(photos, flags + "4", classes=classes), 8)
    split = dataset(photos, flags + "1 --gradient_accumulation_steps 2", classes=classes)
    turns = zip(batches_of(split, 5, start, 0, 2), batches_of(split, 5, start, 1, 2), strict=True)
    assert [example for pair in turns for batch in pair for example in batch] == whole[2 * start :][:40]
    assert stream(dataset(photos, flags + "3", classes=classes), 4, start) == whole[2 * start :][:24]
    assert len({example.seed for example in whole}) == len(whole)


@given(shapes=st.lists(sizes, min_size=1, max_size=9), batch=st.integers(1, 4), seed=seeds)
def test_buckets_give_full_batches_of_one_shape_and_favour_no_photo(shapes, batch, seed):
    photos = photos_of(shapes)
    data = dataset(photos, f"--train_batch_size {batch} --seed {seed}", BUCKETS, photos_of([(32, 32)], CLASS))
    batches = list(batches_of(data, len(photos)))
    assert all(len(each) == 2 * batch and len({example.view.size for example in each}) == 1 for each in batches)
    uses = Counter(example.view.photo for each in batches for example in each if not example.is_class)
    assert uses == dict.fromkeys(photos, batch)


@given(size=sizes, units=st.integers(16, 128), share=st.floats(0, 1, exclude_max=True))
def test_a_bucket_keeps_the_area_and_a_crop_lies_within_the_photo(size, units, share):
    buckets = make_buckets(data_options(f"--use_aspect_ratio_buckets --resolution {16 * units}"), 16)
    height, width = nearest_bucket(size, buckets)
    assert height % 16 == width % 16 == 0
    assert height * width == pytest.approx((16 * units) ** 2, rel=0.08)
    assert height / width == pytest.approx(min(max(size[0] / size[1], 0.5), 2), rel=0.16)
    view = trainer.View.at(Photo("", size=size), (height, width), share)
    scale = max(height / size[0], width / size[1])
    assert 0 <= view.top <= size[0] * scale - height + 0.51
    assert 0 <= view.left <= size[1] * scale - width + 0.51


def test_crops_flips_and_dropped_captions():
    photos = photos_of([(32, 331)])
    examples = stream(dataset(photos, "--crop_variants 3 --random_flip --caption_dropout 0.25"), 1000)
    assert sorted(left // 100 for left in {example.view.left for example in examples}) == [0, 1, 2]
    assert sum(example.view.flip for example in examples) == pytest.approx(1000, abs=80)
    assert Counter(example.prompt for example in examples) == pytest.approx({"": 500, PROMPT: 1500}, abs=80)
    assert {example.view.left for example in stream(dataset(photos, "--center_crop"), 9)} == {150}


def test_an_epoch_covers_the_larger_set():
    def steps(flags, processes):
        args = options("--num_train_epochs 3 --train_batch_size 2 --gradient_accumulation_steps 2 " + flags)
        return Plan.of(
            ScheduleOptions.of(args), TrainingSet.read(DataOptions.of(args)).images_per_epoch, processes
        ).steps

    assert steps("--repeats 2", 1) == 9
    assert steps("--with_prior_preservation --class_data_dir absent --class_prompt x", 2) == 39
