"""The one rule for a layer's name."""

from types import SimpleNamespace

from torch import nn

from torchdebug._introspect.layer_names import ModelNames


def test_the_variable_is_prefixed_only_where_the_path_would_not_identify_the_layer():
    net = nn.Sequential(nn.ReLU(), nn.Sequential(nn.ReLU(), nn.Linear(1, 1)))
    student = nn.ModuleDict({"head": nn.ReLU(), "blocks": nn.ModuleList([nn.ReLU()])})
    trainer = SimpleNamespace(model=nn.ModuleDict({"head": nn.ReLU()}))
    names = ModelNames({"part": net[1], "net": net, "student": student, "trainer": trainer}.items())
    modules = [net, net[1][1], student.blocks[0], student.head, trainer.model.head, nn.Tanh()]
    expected = ["net", "net.1.1", "blocks.0", "student.head", "trainer.model.head", "Tanh"]
    assert [names.locate(module).name for module in modules] == expected
    assert names.locate(student.blocks[0]).expression == "student.blocks[0]"
