"""What the page does in its working folder, without a browser."""

import json
import os
import re
import shlex
import shutil
import sys
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from PIL import Image
from runs import DATA, ROOT, SCRIPT, assert_same, checked_job, snapshot, train, trainer

from dreambooth_tools.status import LOCK_FILE, Status
from dreambooth_tools.training.folder import OutputOptions, RunFolder
from dreambooth_tools.ui import runs as ui_runs
from dreambooth_tools.ui import shown
from dreambooth_tools.ui.bases import BASES, Machine
from dreambooth_tools.ui.form import Form, Settings, as_typed
from dreambooth_tools.ui.jobs import Job, Queue, as_lines, error_in, progress_in
from dreambooth_tools.ui.page import Page
from dreambooth_tools.ui.server import PASSWORD_VARIABLE, choose_password, is_from_elsewhere, parse_args
from dreambooth_tools.ui.workspace import Workspace
from dreambooth_tools.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("no_plot")
TOKEN = "hf_" + "aB3" * 12
BALL = Settings(noun="ball", own_base=str(DATA / "base"), flags="--subject_score_model none")


@pytest.fixture(scope="module")
def form():
    return Form(SCRIPT, BASES)


@pytest.fixture
def work(form, tmp_path, monkeypatch):
    """A working folder whose jobs only wait."""
    (root := tmp_path / "work").mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setattr(Queue, "wake", lambda _: None)
    return Workspace(root, form)


@pytest.fixture
def with_photos(work):
    work.album.add_folder(DATA / "subject")
    return work


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


# The photos


def test_a_run_gets_the_photos_as_the_page_shows_them_and_the_originals_stay(work, photos):
    (photos / "metadata.csv").write_bytes("\ufefffile_name,text\r\n0.png,sks ball in a café\r\n1.png,old\r\n".encode())
    shutil.copy(DATA / "masks" / "2.png", photos / "2-masklabel.png")
    shutil.copytree(DATA / "second_subject", photos / "reg", ignore=shutil.ignore_patterns("*.txt"))
    before = snapshot(photos)
    said = work.album.add_folder(photos)
    assert said[0] == "Added 5 photos." and "named like class images" in said[1]
    work.album.edit("1.png", "sks ball, new", None)
    work.album.edit("3.png", None, False)
    work.start(BALL)
    work.album.edit("0.png", "too late", False)
    work.clear_photos()
    job = checked_job(work.run("ball").job.command[2:])
    found = {Path(photo.name).name: (photo.caption, bool(photo.mask)) for photo in job.photos}
    expected = {"0.png": ("sks ball in a café", False), "1.png": ("sks ball, new", False), "2.png": ("", True)}
    assert found == expected | {"4.png": ("", False)}
    assert snapshot(photos) == before


def test_two_photos_of_one_name_are_both_kept_each_with_its_caption(work, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(DATA / "second_subject" / "1.png", "0.PNG")
        archive.writestr("0.txt", "the other")
    work.album.add_files([DATA / "subject" / "0.png", DATA / "subject" / "0.txt", tmp_path / "a.zip"])
    captions = {(work.album.folder / name).read_bytes(): work.album.caption(name) for name in work.album.names()}
    assert captions == {
        (DATA / "second_subject" / "1.png").read_bytes(): "the other",
        (DATA / "subject" / "0.png").read_bytes(): (DATA / "subject" / "0.txt").read_text().strip(),
    }


def test_a_name_from_the_browser_reaches_no_other_file(with_photos):
    for name in ("../settings.json", "0.txt", str(DATA / "subject" / "0.png")):
        with pytest.raises(UserError, match="no longer among the photos"):
            with_photos.album.edit(name, "text", False)
    for name in ("..", "dreambooth-ui", str(DATA)):
        with pytest.raises(UserError, match="There is no run called"):
            with_photos.run(name)


def test_a_thumbnail_is_upright_and_tells_no_place(tmp_path):
    tags = Image.Exif()
    tags[0x0112] = 6  # turned by a quarter
    tags[0x010E] = "at my house"
    Image.new("RGB", (800, 400)).save(tmp_path / "photo.jpg", exif=tags)
    shown.Shelf(tmp_path / "cache").thumbnail(tmp_path / "photo.jpg")
    (file,) = tmp_path.glob("cache/*/*")
    assert Image.open(file).size == (192, 384) and b"house" not in file.read_bytes()


# The form


@pytest.mark.parametrize(
    ("changes", "field", "text"),
    [
        ({"noun": " "}, "noun", "Say what it is"),
        ({"trigger": ""}, "trigger", "rare word"),
        ({"own_base": "no/such/folder"}, "base", "no/such/folder"),
        ({"own_base": str(DATA / "subject")}, "base", "subject"),
        ({"name": "../up"}, "name", "cannot name a folder"),
        ({"name": "dreambooth-ui"}, "name", "already"),
        ({"flags": "--rank many"}, "flags", "--rank"),
        ({"flags": "--validation_prompt 'open"}, "flags", "not closed"),
        ({"flags": "--output_dir=/"}, "flags", "The name above"),
        ({"flags": "--help"}, "flags", "start no run"),
        ({"flags": "--instance_data_dir other"}, "flags", "given twice"),
        ({"config": "gone.yaml"}, "config", "gone.yaml"),
    ],
)
def test_a_mistake_is_found_beside_its_field(changes, field, text, with_photos):
    assert with_photos.mistakes(BALL, is_final=True) == {}
    mistakes = with_photos.mistakes(replace(BALL, **changes), is_final=True)
    assert list(mistakes) == [field] and text in mistakes[field]


def test_texts_stay_texts_in_the_command(form):
    settings = replace(BALL, kind="style", trigger="--rank=9 $(id) 'é\"", name="--seed", flags=r"--cache_dir C:\a")
    command = form.command(form.words(settings, has_photos=True))
    assert shlex.split(as_typed(command).replace("\\\n", "")) == command
    args = trainer.parse_args(command[2:])
    assert (args.instance_prompt, args.output_dir) == ("--rank=9 $(id) 'é\" style", "--seed")
    assert (args.rank, args.seed, args.cache_dir) == (4, None, r"C:\a")


def test_another_trainers_config_keeps_what_the_fields_leave_open(work, tmp_path):
    shutil.copytree(DATA / "subject", tmp_path / "img" / "3_sks ball")
    config = {"pretrained_model_name_or_path": str(DATA / "base"), "train_data_dir": str(tmp_path / "img")}
    config |= {"network_module": "networks.lora", "network_dim": 6, "resolution": "32,32", "output_dir": "theirs"}
    (tmp_path / "kohya.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items()))
    settings = Settings(trigger="", name="mine", config=work.keep_config(tmp_path / "kohya.toml"))
    assert work.mistakes(settings, is_final=True) == {}
    args = trainer.parse_args(work.run(work.start(settings)).job.command[2:])
    assert (args.rank, args.output_dir, args.preset) == (6, "mine", None)


def test_no_token_is_stored(with_photos, tmp_path):
    (tmp_path / "config.yaml").write_text(f"hub_token: {TOKEN}\nrank: 2\n")
    assert "rank: 2" in Path(with_photos.keep_config(tmp_path / "config.yaml")).read_text()
    for settings in (replace(BALL, flags="--hub_token secret"), replace(BALL, own_base=TOKEN)):
        assert "keeps no token" in with_photos.mistakes(settings)["flags"]
        with_photos.store(settings)
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert not [path for path in files if re.search(b"secret|hf_aB3", path.read_bytes())]


def test_the_listed_bases_need_what_the_manual_says():
    table = re.findall(r"\| `(\S+)` \| (\d+) GB \| (\d+) GB \|", (ROOT / "docs" / "models.md").read_text())
    edits_only = {"Qwen/Qwen-Image-Edit-2509"}
    listed = {(base.model, str(base.vram), str(base.main_memory)) for base in BASES}
    assert listed == {row for row in table if row[0] not in edits_only}


@pytest.mark.parametrize(
    ("vram", "main_memory", "lacks"),
    [(14.7, 12.7, ["wants 32 GB of main memory", ""]), (7.6, 31.2, ["", ""]), (5.8, 32, ["needs 8 GB of VRAM"] * 2)],
)
def test_a_base_suits_a_machine_by_the_size_that_it_is_sold_as(vram, main_memory, lacks):
    assert [base.lack_in(Machine("", vram, main_memory)) for base in BASES[:2]] == lacks


# The runs


def test_a_run_of_the_command_line_goes_on_from_its_own_folder(work, monkeypatch, baseline):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT)])
    shutil.copytree(DATA / "subject", "project/photos")
    monkeypatch.chdir("project")
    train("ball", "--instance_data_dir photos")
    work.go_on(work.run("project/ball"), last_step=4)
    job = work.run("project/ball").job
    monkeypatch.chdir(job.cwd)
    trainer.main(trainer.parse_args(job.command[2:]))
    assert_same(work.root / "project" / "ball", baseline("--max_train_steps 4"))


def test_a_run_of_another_program_is_not_continued_with_this_recipe(work, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["my_loss.py"])
    train("ball")
    with pytest.raises(UserError, match="trained by my_loss"):
        work.go_on(work.run("ball"), last_step=4)


def test_runs_of_earlier_releases_are_listed(work):
    for state in (ROOT / "tests" / "stored").glob("format-?"):
        step = json.loads((state / "state.json").read_text())["progress"]["step"]
        shutil.copytree(state, work.root / state.name / f"checkpoint-{step}")
        shutil.copy(state / "config.yaml", work.root / state.name)
        (work.root / state.name / "metrics.jsonl").touch()
    runs = work.runs()
    assert len(runs) >= 3 and all(run.saved_step and run.kept_steps for run in runs.values())


def test_a_refresh_reads_one_page_of_photos_and_no_config_twice(work, baseline, tmp_path, monkeypatch):
    for number in range(200):
        (folder := work.root / f"run-{number}").mkdir()
        for name in ("config.yaml", "metrics.jsonl") if number < 3 else (".status.json",):
            os.link(baseline("") / name, folder / name)
    photo = shutil.copy(DATA / "subject" / "0.png", tmp_path)
    for number in range(2000):
        os.link(photo, work.album.folder / f"{number}.png")
    decoded, parsed = [], []
    decode, load = shown.decode, yaml.safe_load
    monkeypatch.setattr(shown, "decode", lambda *given: decoded.append(given) or decode(*given))
    monkeypatch.setattr(yaml, "safe_load", lambda text: parsed.append(text) or load(text))
    page = Page(work, tmp_path / "cache", [])
    ui = page.ui
    inputs = {ui.chosen: "run-7", ui.page: 99, ui.step: "best", ui.shown: {}}
    first = page.refresh(inputs)
    assert first[ui.runs]["value"].count("<li>") == 200 and "Page 100 of 100" in first[ui.cards]["value"]
    assert list(page.refresh(inputs)) == [ui.shown]
    assert len(decoded) == 20 and len(parsed) == 3


# The queue


def noting_job(name, tmp_path, seconds=0.3):
    program = "import sys, time; log = open(sys.argv[1], 'a', buffering=1); print('+' + sys.argv[2], file=log); "
    program += f"time.sleep({seconds}); print('-' + sys.argv[2], file=log)"
    command = [sys.executable, "-c", program, str(tmp_path / "order"), name]
    return Job("train", name, str(tmp_path / name), command, str(tmp_path))


def test_jobs_run_once_each_in_turn_and_after_a_run_of_the_command_line(tmp_path):
    queues = [Queue(tmp_path / "queue", tmp_path) for _ in range(2)]  # as of a server, and of the next
    with RunFolder(OutputOptions(output_dir=str(tmp_path / "by-hand"))).locked():
        for queue, name in zip(queues * 3, "aabcde", strict=True):
            queue.add(noting_job(name, tmp_path, 100 if name == "d" else 0.3))
        queues[0].cancel(noting_job("c", tmp_path).key)
        time.sleep(1.5)
        assert not (tmp_path / "order").exists()
    until(lambda: (tmp_path / "order").exists() and "+d" in (tmp_path / "order").read_text())
    queues[1].cancel(noting_job("d", tmp_path).key)
    until(lambda: not queues[0].jobs("waiting") and not queues[0].jobs("running"))
    assert (tmp_path / "order").read_text().split() == ["+a", "-a", "+b", "-b", "+d", "+e", "-e"]
    assert [job.exit_code for job in queues[0].jobs("ended")] == [0, 0, None, None, 0]


def test_after_a_restart_of_the_machine_the_waiting_jobs_run(tmp_path):
    queue = Queue(tmp_path / "queue", tmp_path)
    queue.write(noting_job("a", tmp_path), "running")
    queue.write(replace(noting_job("b", tmp_path), cwd=str(tmp_path / "gone")), "waiting")
    queue.write(noting_job("c", tmp_path), "waiting")
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / LOCK_FILE).touch()
    Status(step=7).write(tmp_path / "a")
    queue.wake()
    until(lambda: len(queue.jobs("ended")) == 3)
    assert (tmp_path / "order").read_text().split() == ["+c", "-c"]
    assert ui_runs.find_runs(tmp_path, queue)["a"].state == "stopped"
    assert "Cannot start b" in error_in(queue.log(queue.find("train", tmp_path / "b")))


def test_a_log_is_read_as_a_terminal_shows_it():
    lines = as_lines(b"start\r\n\rCaptions:   0%|  | 0/5 [00:00]\rCaptions:  60%|## | 3/5 [00:01]\x1b[A")
    assert len(lines) == 2 and progress_in(lines) == "Captions: 3 of 5"
    assert (
        error_in(["Warning: x", "Error: 2 things need mending.", "  a", "  b"]) == "2 things need mending.\n  a\n  b"
    )


# Who may ask


@pytest.mark.parametrize(
    ("method", "headers", "has_password", "is_refused"),
    [
        ("POST", {"host": "localhost:9000", "sec-fetch-site": "same-origin"}, False, False),  # through SSH
        ("POST", {"host": "[::1]:7860"}, False, False),
        (
            "GET",
            {"host": "127.0.0.1:7860", "sec-fetch-site": "cross-site", "sec-fetch-dest": "document"},
            False,
            False,
        ),
        ("GET", {"host": "127.0.0.1:7860", "sec-fetch-site": "cross-site", "sec-fetch-dest": "iframe"}, False, True),
        ("POST", {"host": "127.0.0.1:7860", "sec-fetch-site": "same-site"}, False, True),
        ("POST", {"host": "127.0.0.1:7860", "origin": "null"}, False, True),
        ("GET", {"host": "rebound.test:7860", "sec-fetch-site": "same-origin"}, False, True),
        ("POST", {"host": "box.test:7860", "origin": "http://box.test:7860"}, True, False),
        ("POST", {"host": "box.test:7860", "origin": "http://box.test:8888"}, True, True),
    ],
)
def test_only_the_page_itself_may_ask(method, headers, has_password, is_refused):
    scope = {
        "method": method,
        "path": "/",
        "headers": [(key.encode(), text.encode()) for key, text in headers.items()],
    }
    assert is_from_elsewhere(scope, has_password) == is_refused


def test_whatever_others_can_reach_has_a_password(monkeypatch):
    assert choose_password(parse_args([])) is None
    first, second = (choose_password(parse_args(flags)) for flags in (["--share"], ["--host", "0.0.0.0"]))
    assert len(first) == 16 and first != second
    monkeypatch.setenv(PASSWORD_VARIABLE, "a long one of my own")
    assert choose_password(parse_args([])) == "a long one of my own" and PASSWORD_VARIABLE not in os.environ
    monkeypatch.setenv(PASSWORD_VARIABLE, "")
    with pytest.raises(UserError, match="too short"):
        choose_password(parse_args(["--share"]))
