import gzip
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from package.interpreted import interpreted
from plans import FREE_LINKS
from safetensors.torch import load_file, save_file
from torch import nn
from toys import batch, mlp

import shardwise as sw
from shardwise.io.package import explain_package, export, file, is_package, native, read_weights

VERSION_1 = Path(__file__).with_name("weights_version_1.swpkg")


def forward(model, x, scale=1.0, mask=None):
    return model(x) * scale


def write(path, mesh=1, **options):
    sw.compile(forward, mesh, hardware=FREE_LINKS, **options).export(path, mlp(), batch(0), 2.0)
    return path


@pytest.fixture
def path():
    with interpreted() as path:
        yield write(path)


def test_the_weights_of_version_4_open():
    """Never write the file anew. It is a package whose sum is one call, less its native code."""
    path = VERSION_1.with_name("weights_version_4.swpkg")
    with file.open_package(path) as package:
        assert package.version == 4
    torch.testing.assert_close(read_weights(path), {"weight": torch.arange(32.0).reshape(4, 8)}, rtol=0, atol=0)


def test_the_weights_of_version_5_open():
    """Never write the file anew. It is a package with a loop, less its native code."""
    path = VERSION_1.with_name("weights_version_5.swpkg")
    with file.open_package(path) as package:
        assert package.version == 5
    torch.testing.assert_close(read_weights(path), {"weight": torch.arange(128.0).reshape(64, 2)}, rtol=0, atol=0)


def test_the_weights_of_version_1_still_open():
    """The file must never be written again. It is a package of a tied model for two ranks, less its native code."""
    weight = torch.arange(6.0).reshape(3, 2)
    expected = {"0.weight": weight, "0.count": torch.tensor(7), "1.weight": weight}
    expected["1.bias"] = torch.tensor([0.5, -1, 2], dtype=torch.bfloat16)
    weights = read_weights(VERSION_1, "model")
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert weights["0.weight"] is weights["1.weight"]
    assert list(read_weights(VERSION_1)) == [f"model.{key}" for key in expected]
    assert torch.equal(load_file(VERSION_1)["model.0.weight"], weight)
    with pytest.raises(ValueError, match="no module 'net'; the names of its weights begin with model"):
        read_weights(VERSION_1, "net")


def test_explain_shows_the_inputs_and_the_plan_without_loading_code():
    with interpreted() as path:
        write(path, 2, pins={"model.0.weight": "S0"})
        with mock.patch.object(native, "runner", side_effect=AssertionError):
            text = explain_package(path)
    assert text.startswith("Package of forward(x, scale, mask)") and f"2 ranks, torch {torch.__version__}" in text
    assert "takes:\n  scale: a float\n  x: float32[8, 6]\nPlan for Mesh(2)" in text and "model.0.weight  S0" in text


def test_another_number_of_ranks_is_refused():
    with interpreted() as path, pytest.raises(sw.PlanError, match="exported for 64 ranks, but this job has 1"):
        sw.load_program(write(path, 64))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"torch": "2.11.0"}, "compiled for torch 2.11.0, and this is torch"),
        ({"system": "linux on riscv64"}, "compiled for linux on riscv64"),
        ({"features": ["avx99"], "processor": "Future"}, r"a processor with avx99 \(Future\), which this one .* lacks"),
        ({"cuda": ["99.0"]}, "compute capability 99.0"),
    ],
)
def test_code_for_another_target_is_refused_and_its_weights_still_open(path, change, message):
    with mock.patch.object(native, "target", return_value=native.target([]) | change):
        write(path)
    with pytest.raises(sw.FormatError, match=message):
        sw.load_program(path)
    torch.testing.assert_close(read_weights(path, "model"), mlp().state_dict())


def test_a_later_format_is_refused_and_its_weights_still_open(path):
    with mock.patch.object(file, "FORMAT_VERSION", 99):
        write(path)
    with pytest.raises(sw.FormatError, match=r"format version 99, .* Upgrade shardwise"):
        sw.load_program(path)
    torch.testing.assert_close(read_weights(path, "model"), mlp().state_dict())


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_an_earlier_format_does_not_run(version):
    path = VERSION_1.with_name(f"weights_version_{version}.swpkg")
    for read in (sw.load_program, explain_package):
        with pytest.raises(sw.FormatError, match=rf"format version {version}, .* Export it again"):
            read(path)


@pytest.mark.filterwarnings("error:.*which the model does not use")
@pytest.mark.parametrize("version", [2, 3, 4, 5])
def test_load_reads_the_weights_of_every_format(version):
    path = VERSION_1.with_name(f"weights_version_{version}.swpkg")
    weights = read_weights(path)
    module = nn.Module()
    for key, tensor in weights.items():
        *owners, name = key.split(".")
        owner = module
        for part in owners:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        owner.register_buffer(name, torch.zeros_like(tensor))
    sw.load(path, model=module)
    torch.testing.assert_close(dict(module.state_dict()), weights, rtol=0, atol=0)


def test_the_simplest_package_has_the_current_format(path):
    with file.open_package(path) as package:
        assert package.version == file.FORMAT_VERSION


def test_a_missing_custom_operator_is_named(path):
    with mock.patch.object(native, "custom_operators", return_value={"mine::fancy"}):
        write(path)
    with pytest.raises(sw.Error, match=r"custom operator mine::fancy\. Import the module"):
        sw.load_program(path)


def test_a_truncated_file_is_called_that(path):
    content = path.read_bytes()
    for length in (0, 5, 8, 9, 40, 300, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        for read in (sw.load_program, read_weights, explain_package):
            with pytest.raises(sw.FormatError, match="is truncated"):
                read(path)
    assert is_package(path)


def test_no_changed_byte_gives_a_wrong_answer(path):
    content, expected = path.read_bytes(), forward(mlp(), batch(1), 3.0)
    header = 8 + int.from_bytes(content[:8], "little")
    for place in [*range(0, header, 3), *range(header, len(content), 37)]:
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        try:
            program = sw.load_program(path)
        except sw.FormatError:
            continue
        assert place < header
        torch.testing.assert_close(program(batch(1), 3.0), expected)


def test_other_files_are_not_packages(path):
    other = path.with_name("other")
    for make, message in [
        (lambda: other.write_bytes(gzip.compress(path.read_bytes())), "It is an archive"),
        (lambda: torch.save(mlp().state_dict(), other), "not a shardwise package"),
        (lambda: save_file(mlp().state_dict(), other), "Pass a file that .export wrote"),
        (lambda: other.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda: other.write_text(json.dumps({"format": "shardwise plan"})), "not a shardwise package"),
    ]:
        make()
        assert not is_package(other)
        with pytest.raises(sw.FormatError, match=message):
            sw.load_program(other)
    assert is_package(path) and not is_package(path.parent) and not is_package(path.with_name("missing"))
    with pytest.raises(sw.FormatError, match="a package is one file"):
        sw.load_program(path.parent)
    with pytest.raises(FileNotFoundError):
        sw.load_program(path.with_name("missing"))


def test_a_failed_export_leaves_the_old_package_and_a_loaded_program_outlives_its_file(path):
    content, program = path.read_bytes(), sw.load_program(path)
    with mock.patch.object(os, "fsync", side_effect=OSError("disk full")), pytest.raises(OSError, match="disk full"):
        write(path, 2)
    with mock.patch.object(export, "has_cpp_compiler", lambda: False), pytest.raises(sw.Error, match=r"C\+\+ compiler"):
        write(path, 2)
    assert path.read_bytes() == content and list(path.parent.iterdir()) == [path]
    path.with_name("ordinary").touch()
    assert path.stat().st_mode == path.with_name("ordinary").stat().st_mode
    path.write_bytes(b"")
    torch.testing.assert_close(program(batch(1)), forward(mlp(), batch(1)))


def test_a_rank_reads_only_its_own_share(ranks):
    def run():
        rank = torch.distributed.get_rank()
        torch.manual_seed(0)
        model = nn.Linear(6, 10)
        with interpreted() as path:
            sw.compile(model, hardware=FREE_LINKS, pins={"weight": "S0"}).export(path, batch(0))
            content, others = path.read_bytes(), model.weight.detach().chunk(2)[1 - rank].numpy().tobytes()
            spoiled = path.with_name("spoiled")
            spoiled.write_bytes(content.replace(others, bytes(len(others))))
            torch.testing.assert_close(sw.load_program(spoiled)(batch(1)), model(batch(1)))
            with pytest.raises(sw.FormatError, match="weight does not match its checksum"):
                read_weights(spoiled)
            own = model.weight.detach().chunk(2)[rank].numpy().tobytes()
            spoiled.write_bytes(content.replace(own, bytes(len(own))))
            with pytest.raises(sw.FormatError, match="weight does not match its checksum"):
                sw.load_program(spoiled)

    ranks(2, run)
