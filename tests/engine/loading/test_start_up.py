"""Damaged files and too little memory give one line, and no file's code or pickle is ever run."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from s1.v1.decision_pb2 import PredictRequest
from s1_engine import LoadError
from s1_engine.core.messages import Request
from s1_engine.inputs.parts import Control
from s1_engine.loading import memory
from s1_engine.loading.checkpoint import Checkpoint
from s1_engine.models.mixers import Attention
from s1_engine.reference import Reference
from s1_engine.runner import kv_cache
from s1_server import LocalServer, cli
from s1_server.cli.flags import flags_for
from support.samples import QUESTIONS, TREE, logits, png, serve
from support.waiting import PATIENCE

CONFIG, INDEX = "base/config.json", "base/model.safetensors.index.json"
SHARD = "base/model-00002-of-00004.safetensors"
TOKENIZER, TOKENIZER_CONFIG = "base/tokenizer.json", "base/tokenizer_config.json"
PROCESSOR = "base/preprocessor_config.json"
LORA_CONFIG, LORA = "adapters/text/adapter_config.json", "adapters/text/adapter_model.safetensors"
JSON_FILES = [CONFIG, INDEX, TOKENIZER, PROCESSOR, LORA_CONFIG]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 991808\n"
ASKED, SCREENS = QUESTIONS[:1], [{"text": TREE}, {"image": png(64, 64)}]


@pytest.fixture
def copied(copied, tmp_path, monkeypatch):
    """Settings for a copy of the checkpoint, in the working folder, that a test may damage."""
    monkeypatch.chdir(tmp_path)
    return dataclasses.replace(copied, model="base", adapter="adapters")


def refusal(settings, **changes):
    with pytest.raises(LoadError) as caught, LocalServer(dataclasses.replace(settings, **changes)):
        pass
    [line] = str(caught.value).splitlines()
    return line


def put(file, key, value):
    """`key` has dots between the levels of the JSON."""
    content = holder = json.loads(Path(file).read_text())
    *parents, last = key.split(".")
    for parent in parents:
        holder = holder[parent]
    holder[last] = value
    Path(file).write_text(json.dumps(content))


def edit_first_tensor(file, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = min(tensors)
    tensors[name] = edit(tensors[name])
    save_file(tensors, file)
    return name


def answers(client):
    return [logits(client.predict(ASKED, **screen)) for screen in SCREENS]


def reference_answers(settings):
    checkpoint, cpu = Checkpoint(settings), torch.device("cpu")
    requests = (Request.of(PredictRequest(questions=ASKED, **screen)) for screen in SCREENS)
    return [
        Reference(checkpoint, r.modality, cpu, torch.float32).one_at_a_time(r) for r in requests
    ]


@pytest.fixture(scope="module")
def sound_reference_answers(tiny):
    return reference_answers(tiny)


@pytest.mark.parametrize("file", [*JSON_FILES, SHARD, LORA])
def test_a_damaged_file_is_named_with_its_fault(copied, file):
    path, whole = Path(file), Path(file).read_bytes()
    faults = {"is empty": b"", "cut short": whole[: len(whole) // 2], "LFS": LFS_POINTER.encode()}
    if file in JSON_FILES:
        faults |= {"JSON object": b"[]", "is not JSON": b"[" * 100_000}
    for fault, content in faults.items():
        path.write_bytes(content)
        line = refusal(copied)
        assert file in line and fault in line, line


@pytest.mark.parametrize("file", [CONFIG, INDEX, SHARD, TOKENIZER, PROCESSOR, LORA_CONFIG, LORA])
def test_a_missing_file_is_named(copied, file):
    Path(file).unlink()
    assert Path(file).name in refusal(copied)


def test_an_unreadable_shard_is_refused_in_the_systems_words(copied):
    Path(SHARD).unlink()
    Path(SHARD).mkdir()  # Unlike a file without permissions, root cannot read it either.
    assert refusal(copied) == f"cannot read {SHARD}: Is a directory"


@pytest.mark.parametrize(
    ("file", "key", "value", "named"),
    [
        (CONFIG, "model_type", [], "model_type is []"),
        (CONFIG, "dtype", "half-ish", CONFIG),
        (CONFIG, "text_config.hidden_size", -1, CONFIG),
        (CONFIG, "text_config.rope_parameters.mrope_section", [4], "mrope_section"),
        (CONFIG, "vision_config.num_heads", 5, "num_heads"),
        (CONFIG, "transformers_weights", "adapter_model.bin", "transformers_weights"),
        (INDEX, "weight_map", {"a": "shard.bin"}, "each tensor's .safetensors file"),
        (INDEX, "weight_map", [], "weight_map"),
        (INDEX, "weight_map", {"a": 1}, "weight_map"),
        (TOKENIZER, "model", 3, TOKENIZER),
        (TOKENIZER, "model.vocab.unheard", 1100, "ids up to 1100, but the embedding has 1100 rows"),
        (PROCESSOR, "image_mean", "grey", PROCESSOR),
        (PROCESSOR, "image_std", [1, 0, 1], "image_std"),
        (LORA_CONFIG, "target_modules", 3, "target_modules = 3"),
        (LORA_CONFIG, "target_modules", "(", LORA_CONFIG),
        (LORA_CONFIG, "alpha_pattern", {"q_proj": "8"}, "alpha_pattern"),
        (LORA_CONFIG, "lora_alpha", float("nan"), "lora_alpha = nan"),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused(copied, file, key, value, named):
    put(file, key, value)
    assert named in refusal(copied)


def test_a_tokenizer_needs_only_the_added_tokens_that_prompts_hold(copied):
    added = json.loads(Path(TOKENIZER).read_text())["added_tokens"]
    spare = (added[-1] | {"id": added[-1]["id"] + n, "content": f"<{n}>"} for n in range(1, 500))
    put(TOKENIZER, "added_tokens", [*added, *spare])
    [last] = Checkpoint(copied).format.tokenizer.encode([(Control("<499>"),)])
    assert last.ids[0] > 1100
    put(TOKENIZER, "added_tokens", [token for token in added if token["content"] != "<think>"])
    assert "lacks the control token <think>" in refusal(copied)


def test_an_adapter_for_another_size_is_refused_with_the_name_of_its_base(copied):
    put(LORA_CONFIG, "base_model_name_or_path", "Qwen/Qwen3.5-9B")
    name = edit_first_tensor(LORA, lambda tensor: tensor.repeat(1, 2))
    assert f"(an adapter for Qwen/Qwen3.5-9B): {name} has shape" in refusal(copied)


@pytest.mark.parametrize("file", [SHARD, LORA])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_weight_that_is_not_finite_is_refused_by_its_tensors_name(copied, file, value):
    name = edit_first_tensor(file, lambda tensor: tensor.put(torch.tensor(3), torch.tensor(value)))
    assert refusal(copied) == f"{file}: {name} holds NaN or infinity"


def test_integer_weights_are_refused(copied):
    edit_first_tensor(SHARD, lambda tensor: tensor.to(torch.int8))
    assert "torch.int8" in refusal(copied)


def test_one_file_of_weights_outranks_a_stale_index_as_in_transformers(copied, client):
    shards = list(Path("base").glob("model-*"))
    save_file({n: t for s in shards for n, t in load_file(s).items()}, "base/model.safetensors")
    shards[0].unlink()
    with serve(copied) as other:
        assert answers(other) == answers(client)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_json_that_we_read_ourselves_may_come_from_a_windows_editor(copied, client, encoding):
    for path in map(Path, (INDEX, LORA_CONFIG)):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    with serve(copied) as other:
        assert answers(other) == answers(client)
    with pytest.raises(LoadError, match="save it as UTF-8 without a byte-order mark"):
        reference_answers(copied)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("file", [CONFIG, TOKENIZER, PROCESSOR])
def test_a_byte_order_mark_that_transformers_cannot_read_is_named(copied, file, encoding):
    Path(file).write_text(Path(file).read_text("utf-8"), encoding)
    line = refusal(copied)
    assert file in line and "save it as UTF-8 without a byte-order mark" in line


@pytest.fixture
def unpickled(monkeypatch):
    """The files given to `torch.load`, which is how Transformers and PEFT open a pickle."""
    files = []
    monkeypatch.setattr(torch, "load", lambda file, *_, **__: files.append(file))
    return files


@pytest.mark.parametrize("command", ["serve", "verify"])
@pytest.mark.parametrize("pickle", ["base/pytorch_model.bin", "adapters/text/adapter_model.bin"])
def test_weights_in_a_pickle_are_refused_unopened(copied, unpickled, capsys, pickle, command):
    torch.save(load_file(LORA), pickle)
    for path in Path(pickle).parent.glob("*.safetensors*"):
        path.unlink()
    if command == "serve":
        line = refusal(copied)
    else:
        assert cli.main(["verify", "--model=base", "--adapter=adapters", "--device=cpu"]) == 1
        [line] = capsys.readouterr().err.splitlines()
    assert "only safetensors is read" in line and unpickled == []


def test_the_reference_opens_no_pickle_that_lies_beside_sound_weights(
    copied, unpickled, sound_reference_answers
):
    for file in ("base/pytorch_model.bin", "adapters/text/adapter_model.bin"):
        torch.save(load_file(LORA), file)
    assert reference_answers(copied) == sound_reference_answers

    Path(LORA).rename("adapters/text/shard.safetensors")
    Path(f"{LORA}.index.json").write_text('{"weight_map": {"every": "shard.safetensors"}}')
    with pytest.raises(LoadError, match="cannot read an adapter in shards"):
        reference_answers(copied)
    shutil.copytree("adapters/text", "base", dirs_exist_ok=True)
    with pytest.raises(LoadError, match="cannot read an adapter in shards"):
        reference_answers(dataclasses.replace(copied, adapter=None))
    assert unpickled == []


def test_a_checkpoints_own_code_is_neither_run_nor_offered(
    copied, client, sound_reference_answers, monkeypatch, tmp_path
):
    prompts = []
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "no")
    Path("base/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    kinds = "AutoConfig", "AutoModelForImageTextToText", "AutoModelForCausalLM"
    put(CONFIG, "auto_map", dict.fromkeys(kinds, "own.Own"))
    put(CONFIG, "attn_implementation", "flash_attention_2")
    put(TOKENIZER_CONFIG, "auto_map", {"AutoTokenizer": ["own.Own", "own.Own"]})
    put(PROCESSOR, "auto_map", {"AutoImageProcessor": "own.Own"})
    with serve(copied) as other:
        assert answers(other) == answers(client)
    assert reference_answers(copied) == sound_reference_answers

    put(PROCESSOR, "image_processor_type", "Own")
    with pytest.raises(LoadError, match="custom code"):
        Checkpoint(copied)  # Transformers would ask only on the main thread, as in verify.
    assert prompts == [] and not Path("ran").exists()


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (
            torch.OutOfMemoryError("Tried to allocate 2.00 GiB"),
            "the GPU has too little free memory",
        ),
        (MemoryError(), "this machine has too little free memory"),
        (OSError(12, os.strerror(12)), "this machine has too little free memory"),
        (RuntimeError("CUDA error: out of memory\nFor debugging consider..."), "out of memory"),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"), "ALLOC_FAILED"),
        (RuntimeError("unable to mmap 9 bytes: Cannot allocate memory (12)"), "allocate memory"),
        (ImportError("libtorch.so: failed to map segment from shared object"), "map segment"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_way_of_running_out_is_blamed_on_memory_and_not_on_a_file(
    tiny, monkeypatch, error, words
):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("s1_engine.loading.tensors.safe_open", fail)
    line = refusal(tiny)
    assert words in line and str(tiny.model) not in line


def test_another_failure_is_not_blamed_on_memory(tiny, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr("s1_engine.loading.startup.load_weights", fail)
    line = refusal(tiny)
    assert "too little" not in line and "illegal memory access" in line


def test_what_a_cpu_plainly_cannot_hold_is_refused_before_loading(tiny, monkeypatch, tmp_path):
    monkeypatch.setattr("s1_engine.loading.startup.load_weights", None)
    assert "weights and cache take 1,048,576.0 GiB" in refusal(tiny, cache_mib=1 << 30)

    (tmp_path / "memory.max").write_text("1000000\n")
    no_swap = memory.psutil.swap_memory()._replace(total=0, free=0)
    monkeypatch.setattr(memory, "CONTAINER_LIMIT", tmp_path / "memory.max")
    monkeypatch.setattr(memory.psutil, "swap_memory", lambda: no_swap)
    assert "too little memory: the weights take" in refusal(tiny)
    with pytest.raises(LoadError, match="too little memory: the weights take"):
        reference_answers(tiny)


def test_a_cache_too_large_for_the_device_fails_before_its_pages_are_listed(tiny, monkeypatch):
    allocate = Attention.allocate_cache

    def past_any_machine(mixer, pages, slots):
        return allocate(mixer, pages if pages == 1 else 1 << 44, slots)

    monkeypatch.setattr(Attention, "allocate_cache", past_any_machine)
    monkeypatch.setattr(kv_cache, "CacheManager", None)
    assert "can't allocate memory" in refusal(tiny)


@pytest.mark.slow
def test_a_process_prints_its_refusal_and_no_warning_progress_or_traceback(copied):
    put(CONFIG, "text_config.bos_token_id", 5000)  # Transformers warns of this.
    name = edit_first_tensor(LORA, lambda tensor: tensor * torch.nan)  # Found midway in loading.
    ended = subprocess.run(
        [sys.executable, "-P", "-m", "s1_server", "serve", "--port=0", *flags_for(copied)],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    line = f"s1 serve: {LORA}: {name} holds NaN or infinity\n"
    assert (ended.returncode, ended.stdout, ended.stderr) == (1, "", line)
