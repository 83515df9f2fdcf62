import shutil
import subprocess
import sys

from playwright.sync_api import sync_playwright

MARKUP = "</title></svg><img src=x onerror=window.injected=1>"
MODEL = f"""
import torch

class Shift(torch.nn.Module):
    def forward(self, x):
        return (x + 1000).abs() - 1000  # <script>window.injected=1</script>

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(8, 8)
        self.add_module({MARKUP.replace(".", "_")!r}, Shift())

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x, x.argmax(-1)

def build():
    torch.save(torch.randn(16, 4, 8), "data.pt")
    return Model(), torch.randn(4, 8)
"""


def test_html_report_shows_partitioning_and_first_drop_and_escapes_names(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    (tmp_path / "data.pt").touch()
    command = "compare net:build --target arm:ethos-u55-128 --calibration data.pt --html page.html"
    subprocess.run([sys.executable, "-m", "lowerkit.common", *command.split()], cwd=tmp_path, check=True)
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "Chromium or Chrome must be on the PATH"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := (tmp_path / "page.html").as_uri())
        page.screenshot(path=tmp_path / "page.png", full_page=True)

        assert requests == [url]
        assert page.locator("img, script").count() == 0
        assert MARKUP.replace(".", "_") in page.inner_text("#finding")
        assert "<script>window.injected=1</script>" in page.inner_text("#finding")
        assert page.locator("#accuracy circle.drop").is_visible()
        get_fill_script = "element => getComputedStyle(element).fill"
        cpu, accelerator = (page.locator(f"#graph rect.{kind}").first for kind in ("cpu", "accelerator"))
        assert cpu.evaluate(get_fill_script) != accelerator.evaluate(get_fill_script)
        assert "argmax" in cpu.locator("..").text_content()
