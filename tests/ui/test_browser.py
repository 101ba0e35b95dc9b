"""The page in a real browser, with its own server, worker and runs."""

import io
import os
import re
import shutil
import signal
import subprocess
import urllib.error
import urllib.request
import zipfile
from contextlib import suppress

import diffusers
import numpy as np
import psutil
import pytest
import torch
from mock_hub import TOKEN, mock_hub, online
from PIL import Image, ImageFilter
from playwright.sync_api import expect, sync_playwright
from runs import DATA, KOHYA, PYTHON, free_port, snapshot, step_of, train, wait_for

from dreambooth_tools.status import Status

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")]
PATIENCE = 120_000  # ms
MARKUP = "</textarea><img src=x onerror=\"document.title='run'\"> ${7*7} {{7}} $(id)"
QUICK = "--num_validation_images 1 --validation_inference_steps 2 --report_to none "
expect.set_options(timeout=PATIENCE)


class Server:
    def __init__(self, folder, environment):
        self.folder = folder
        self.environment = environment
        self.port = free_port()
        self.address = f"http://127.0.0.1:{self.port}"
        self.log = folder.with_name("server.log")

    def start(self, *flags):
        words = [self.folder, "--port", self.port, "--offer", DATA / "offer.yaml", *flags]
        with self.log.open("w") as log:
            command = [*PYTHON, "-m", "dreambooth_tools.ui.server", *map(str, words)]
            self.process = subprocess.Popen(
                command, env=self.environment, stdout=log, stderr=log, start_new_session=True
            )
        wait_for(lambda: "Ctrl-C" in self.log.read_text(), self.process)

    def kill(self):
        """Its whole group, as a closed terminal does."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def status_of(self, path, **headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(urllib.request.Request(self.address + path, headers=headers)).status
        except urllib.error.HTTPError as error:
            return error.code


@pytest.fixture
def site(tiny_model, tmp_path):
    with mock_hub({"facebook/dinov2-small": tiny_model("dino")}) as hub:
        server = Server(tmp_path / "work", online(hub, tmp_path))
        server.hub = hub
        yield server
        server.kill()
    for process in psutil.process_iter(["cwd"]):  # the worker and its run outlive a server
        if (process.info["cwd"] or "").startswith(str(server.folder)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert "Traceback" not in server.log.read_text()


@pytest.fixture
def open_tab(site):
    asked = set()

    def tab(width=1100, address=None):
        page = browser.new_context(viewport={"width": width, "height": 900}).new_page()
        page.set_default_timeout(PATIENCE)
        page.on("request", lambda request: asked.add(request.url))
        page.goto(address or site.address)
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield tab
        browser.close()
    assert not [url for url in asked if not re.match(r"(blob:)?http://127\.0\.0\.[12]:|data:", url)]


def press(page, name):
    page.get_by_role("button", name=name).click()


def go_to(page, name):
    page.get_by_role("tab", name=name).click()


def is_ready(page):
    expect(page.get_by_role("button", name="a striped ball")).to_be_visible()


def fill_in(page, name, flags):
    go_to(page, "Settings")
    page.get_by_label("Name", exact=False).fill(name)
    if not page.locator("#flags textarea").is_visible():
        press(page, "More flags")
    page.locator("#flags textarea").fill(flags)


def start(page, name, flags):
    fill_in(page, name, QUICK + flags)
    press(page, "Start training")
    expect(page.locator(".status h2")).to_contain_text(name)


def has_state(page, state):
    expect(page.locator(".status .state")).to_have_text(state)


def with_offered_photos(page):
    is_ready(page)
    press(page, "a striped ball")
    expect(page.get_by_text("5 photos train")).to_be_visible()


def test_from_a_zip_to_a_lora_that_the_stock_pipeline_loads(site, open_tab, tmp_path):
    originals = shutil.copytree(DATA / "subject", tmp_path / "originals")
    Image.open(originals / "4.png").resize((512, 512)).filter(ImageFilter.GaussianBlur(12)).save(originals / "5.png")
    with zipfile.ZipFile(tmp_path / "ball.zip", "w") as archive:
        for path in originals.glob("[0-3].*"):
            archive.write(path, f"ball/{path.name}")
        archive.writestr("__MACOSX/ball/._0.png", b"\0\5\26\7")
    before = snapshot(originals)
    site.start()
    page, other = open_tab(), open_tab(width=380)
    is_ready(page)
    expect(page.get_by_role("tab")).to_have_text(["Photos", "Settings"])

    page.locator("input[type=file]").first.set_input_files(tmp_path / "ball.zip")
    expect(page.get_by_text("Added 4 photos.")).to_be_visible()
    press(page, "Or name a folder")
    page.get_by_label("The folder's path").fill(str(originals))
    page.keyboard.press("Enter")
    expect(page.get_by_text("Added 2 photos. 4 had been added before.")).to_be_visible()
    expect(page.get_by_label("Caption of 0.png")).to_have_value((originals / "0.txt").read_text().strip())
    expect(page.locator("li[data-name='5.png']")).to_contain_text("blurred")
    page.get_by_label("Train on 5.png").press("Space")
    page.get_by_label("Caption of 0.png").fill(f"[trigger] {MARKUP}")
    page.get_by_label("Caption of 1.png").fill("sks ball, half typed")
    expect(other.get_by_label("Caption of 0.png")).to_have_value(f"[trigger] {MARKUP}")
    expect(other.get_by_label("Train on 5.png")).not_to_be_checked()
    assert other.evaluate("document.documentElement.scrollWidth") <= 380
    page.keyboard.type(" on the grass")  # the refresh has left the focus and the text alone

    press(page, "Next: settings")
    press(page, "Start training")
    expect(page.get_by_role("alert").filter(has_text="Say what it is")).to_be_visible()
    page.get_by_label("Class").fill("ball")
    fill_in(page, "my ball", "--ranks 3")
    expect(page.get_by_text("Did you mean --rank?")).to_be_visible()
    fill_in(page, "my ball", QUICK + "--max_train_steps 20 --subject_score_model facebook/dinov2-small")
    expect(page.locator("#command textarea")).to_have_value(re.compile("'a photo of sks ball'.*steps 20", re.S))
    press(page, "Start training")
    has_state(page, "finished")
    run = site.folder / "my ball"
    assert sorted(path.name for path in run.glob("photos/*.png")) == [f"{number}.png" for number in range(5)]
    assert (run / "photos" / "0.txt").read_text() == f"[trigger] {MARKUP}\n"
    assert (run / "photos" / "1.txt").read_text() == "sks ball, half typed on the grass\n"
    assert snapshot(originals) == before
    expect(page.locator(".step.best h3")).to_contain_text(f"Step {step_of(run / 'best')}")
    expect(page.locator(".step").first).to_contain_text("The likeness is")
    page.wait_for_function("document.querySelector('.step img').naturalWidth == 32")

    press(page, "Next: the result")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download my ball.safetensors").click()
    download.value.save_as(file := tmp_path / download.value.suggested_filename)
    assert file.read_bytes() == (run / KOHYA).read_bytes()
    pipe = diffusers.StableDiffusionPipeline.from_pretrained(DATA / "base")
    options = {"num_inference_steps": 2, "output_type": "np"}
    plain = pipe("sks ball", generator=torch.manual_seed(0), **options).images
    pipe.load_lora_weights(file)
    assert np.abs(pipe("sks ball", generator=torch.manual_seed(0), **options).images - plain).max() > 0.01

    page.get_by_label("Step", exact=True).click()
    page.get_by_role("option", name="Step 3", exact=True).click()
    expect(page.get_by_role("link", name="Download my ball-000003.safetensors")).to_be_visible()
    page.get_by_label("Try a prompt").fill(f"-h [trigger] {MARKUP}")
    press(page, "Try the prompt")
    expect(page.locator(".generated li span")).to_have_text([f"-h sks ball {MARKUP}"] * 2)
    assert page.title() == other.title() == "DreamBooth LoRA trainer"

    train(site.folder / "typed" / "by hand", "--validation_prompt sks --validation_inference_steps 1")
    press(page, "Compare")
    page.get_by_label("Other runs").click()
    page.get_by_role("option", name="typed/by hand").click()
    page.keyboard.press("Escape")
    press(page, "Make the sheet")
    expect(page.get_by_alt_text("The comparison")).to_be_visible()

    press(page, "Publish on the Hugging Face Hub")
    page.get_by_label("Repository").fill("someone/ball")
    page.get_by_label("A token that may write").fill(TOKEN)
    page.get_by_role("button", name="Publish", exact=True).click()
    expect(page.get_by_role("status").filter(has_text="someone/ball")).to_be_visible()
    assert site.hub.files[KOHYA] == (run / "steps" / "my ball-000003.safetensors").read_bytes()
    assert site.hub.is_private == {"someone/ball": True}
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]

    go_to(page, "All runs")
    press(page, "typed/by hand")
    expect(page.locator(".status")).to_contain_text("It has ended after 2 steps.")


def test_runs_and_the_queue_outlive_the_server_and_can_stop_and_go_on(site, open_tab):
    site.start()
    page = open_tab()
    with_offered_photos(page)
    start(page, "long", "--max_train_steps 5000")
    start(page, "short", "--max_train_steps 4")
    has_state(page, "waiting")
    long, short = site.folder / "long", site.folder / "short"
    wait_for(lambda: (Status.read(long) or Status()).step > 2, site.process)
    site.kill()
    step = Status.read(long).step
    site.start()
    assert Status.read(long).state == "running" and Status.read(long).step > step

    page.reload()
    expect(page.locator(".activity li")).to_contain_text(["Now training long", "Then training short"])
    expect(page.locator(".status")).to_contain_text(re.compile(r"Step \d+ of 5000\.\s+About \d+ (min|s) left"))
    press(page, "Stop")
    has_state(page, "stopped")
    stopped_at = Status.read(long).step
    expect(page.locator(".status")).to_contain_text(f"It is saved at step {stopped_at},")
    press(page, "Continue")
    has_state(page, "running")
    assert Status.read(short).state == "finished"  # it came first, and the GPU is for one at a time
    wait_for(lambda: Status.read(long).step > stopped_at, site.process)
    press(page, "What the run has printed")
    expect(page.locator("#log textarea")).to_have_value(re.compile(f"Resuming from .* at step {stopped_at}\\."))
    press(page, "Stop")
    press(page, "Finish here")
    expect(page.get_by_role("link", name="Download long.safetensors")).to_be_visible()
    assert step_of(long) > stopped_at and (long / "long.safetensors").exists()

    go_to(page, "All runs")
    page.locator(".runs").get_by_role("button", name="short").click()
    press(page, "Train longer")
    expect(page.get_by_label("Up to step")).to_have_value("6")
    press(page, "Train up to that step")
    expect(page.locator(".status")).to_contain_text("It has ended after 6 steps.")


def test_a_failure_shows_its_line_and_leads_back_to_its_field(site, open_tab):
    site.start()
    page = open_tab()
    with_offered_photos(page)
    start(page, "ball", "--lora_layers to_nowhere")
    has_state(page, "failed")
    expect(page.locator(".status").get_by_role("alert")).to_contain_text("--lora_layers")
    press(page, "Change the settings")
    expect(page.locator("#flags textarea")).to_have_value(re.compile("to_nowhere"))
    expect(page.get_by_role("alert").filter(has_text="to_nowhere")).to_be_visible()

    start(page, "ball", "--noise_offset 1e30 --max_train_steps 20")  # the name is still free
    expect(page.locator(".status").get_by_role("alert")).to_contain_text(re.compile("diverged.*Lower --learning_rate"))
    expect(page.get_by_role("button", name="Next: the result")).to_be_hidden()


def test_other_sites_and_other_files_are_refused(site, open_tab, tmp_path):
    site.start()
    assert [each.laddr.ip for each in psutil.Process(site.process.pid).net_connections() if not each.raddr] == [
        "127.0.0.1"
    ]
    page = open_tab()
    with_offered_photos(page)
    shown = "/" + page.locator(".photos img").first.get_attribute("src")
    assert site.status_of(shown) == site.status_of("/config") == 200
    assert site.status_of(shown, Host=f"rebound.test:{site.port}") == 403
    (site.folder / "diary.txt").write_text("private")
    for path in (site.folder / "diary.txt", site.folder / "dreambooth-ui" / "next-run" / "settings.json", __file__):
        assert site.status_of(f"/gradio_api/file={path}") == 403

    neighbour = open_tab(address=f"{site.hub.url}/api/models/facebook/dinov2-small")
    answers = []
    neighbour.on("response", lambda response: answers.append(response.status))
    script = "address => fetch(address, {method: 'POST', mode: 'no-cors', body: '{}'})"
    neighbour.evaluate(script, f"{site.address}/gradio_api/queue/join")
    neighbour.wait_for_timeout(200)
    assert answers == [403]


def test_another_host_needs_the_password(site, open_tab):
    site.start("--host", "127.0.0.2")  # no name of this machine's own, but it goes nowhere else
    site.address = f"http://127.0.0.2:{site.port}"
    (password,) = re.findall(r"password is (\S{16})\n", site.log.read_text())
    assert site.status_of("/config") == 401
    page = open_tab()
    for given, text in (("wrong", "Incorrect Credentials"), (password, "What should the model learn?")):
        page.get_by_label("username").fill("me")
        page.get_by_label("password").fill(given)
        press(page, "Login")
        expect(page.get_by_text(text)).to_be_visible()


def test_a_run_on_wan_22_shows_its_clip_and_offers_a_file_for_each_expert(site, open_tab, tiny_model):
    flags = f"--pretrained_model_name_or_path {tiny_model('wan22')} --validation_prompt sks --validation_frames 5 "
    run = train(site.folder / "ball", flags + QUICK + "--learning_rate 3e-2").folder
    site.start()
    page = open_tab()
    is_ready(page)
    go_to(page, "All runs")
    page.locator(".runs").get_by_role("button", name="ball").click()
    pictures = page.locator(".step img")
    expect(pictures).to_have_count(3)
    shown = [page.request.get(address).body() for address in pictures.evaluate_all("all => all.map(each => each.src)")]
    assert sorted(Image.open(io.BytesIO(content)).n_frames for content in shown) == [1, 1, 5]

    press(page, "Next: the result")
    for expert in ("high", "low"):
        with page.expect_download() as download:
            page.get_by_role("link", name=f"Download ball_{expert}_noise.safetensors").click()
        trained = run / f"pytorch_lora_weights_{expert}_noise.safetensors"
        assert download.value.path().read_bytes() == trained.read_bytes()
