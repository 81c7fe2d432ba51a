import matplotlib.image
import pytest

from tests.jupyterlab import open_in_jupyterlab
from tests.shell.sample import MODEL


@pytest.mark.browser
def test_the_inspector_in_jupyterlab(tmp_path):
    expect = pytest.importorskip("playwright.sync_api").expect
    expect.set_options(timeout=60_000)
    cells = [f"%load_ext torchdebug\n{MODEL}", "model(images)", "%debug_shell", "%%debug_shell\nhidden.shape"]
    with open_in_jupyterlab(cells) as lab:
        for index in range(3):
            lab.run(index)
        inspector = lab.cell(2)
        table = inspector.locator(".widget-html").last
        expect(table).to_contain_text("float32[4, 512] cpu")

        lab.command("docmanager:save")
        lab.page.reload()
        inspector.locator("option", has_text="Net.forward").click()
        expect(table).to_contain_text("float32[4, 8, 8, 8] cpu")
        expect(table).not_to_contain_text("float32[4, 512] cpu")
        inspector.locator("option", has_text="hidden").click()
        expect(inspector.locator("img[alt^='hidden']")).to_be_visible()
        for name in ("self: Net", "self.features: Conv2d", "self.features.weight"):
            inspector.locator("option", has_text=name).click()
        expect(inspector.locator("img[alt^='self.features.weight']")).to_be_visible()

        lab.page.set_viewport_size({"width": 700, "height": 1600})
        tensors, output = inspector.locator("select").last.bounding_box(), table.bounding_box()
        assert tensors["x"] + tensors["width"] <= output["x"] + output["width"] + 1

        lab.run(3)
        expect(lab.cell(3)).to_contain_text("torch.Size([4, 8, 8, 8])")
        shots = lab.screenshots(tmp_path, "inspector")
    light, dark = (matplotlib.image.imread(shots[theme])[..., :3].mean() for theme in ("light", "dark"))
    assert dark < 0.4 and light > 0.8
