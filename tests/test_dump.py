"""`jitgen dump` shows what really runs, and its listings teach."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import jitgen
from jitgen import __main__ as command

FORMULAS = """
import numpy as np
import jitgen

@jitgen.elementwise
def smooth(v, x):
    square = x * x  # </span></div><script>document.title = "run"</script> & LLVM-MCA-END
    v.asm.comment("LLVM-MCA-BEGIN <img src=x onerror=document.title='run'>")
    return square * (3 - 2 * x)

@jitgen.cell(gates=1)
def leaky(wx, uh, h):
    candidate = np.tanh(wx[0] + uh[0])
    return 0.9 * h + 0.1 * candidate
"""


@pytest.fixture
def dump(capfdbinary, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text(FORMULAS)

    def dump(line, status=0):
        assert command.main(["dump", *line.split()]) == status
        return capfdbinary.readouterr()[status > 0]

    return dump


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def train(layer, x):
    (y, _), pullback = layer.vjp(x)
    pullback(y)


CALLS = {
    "reduce --shape 100x70": lambda: jitgen.sum(ones(100, 70), 1),
    "reduce --shape 3000x3 --axes 0 --operation mean": lambda: jitgen.mean(ones(3000, 3), 0),
    "reduce --shape 9x8x3 --axes 0,2 --dtype f64": lambda: jitgen.sum(
        ones(9, 8, 3, dtype="f8"), (0, 2)
    ),
    "gru-lbr-bwd --shape 4 --hidden 19": lambda: jitgen.gru_lbr_bwd_postgemm(
        ones(4, 3, 19), *ones(4, 4, 19)
    ),
    "conv-bwd-trans --shape 5x6": lambda: jitgen.conv_bwd_trans(ones(5, 6, 35), 16),
    "conv --shape 1x200 --outputs 64 --padding 1": lambda: jitgen.conv(
        ones(1, 200, 64), ones(64, 64, 3), padding=1, channels_last=True
    ),
    "conv-transpose --shape 2x4x5 --inputs 6 --stride 2 --layout first": lambda: (
        jitgen.conv_transpose(ones(2, 6, 4, 5), ones(6, 32, 3, 3), stride=2)
    ),
    "conv-backward-weights --shape 2x9 --inputs 5": lambda: jitgen.conv_backward_weights(
        ones(2, 9, 5), (32, 5, 3), ones(2, 7, 32), channels_last=True
    ),
    "lstm --shape 3x1 --hidden 256 --peephole": lambda: jitgen.LSTM(64, 256, peephole=True)(
        ones(3, 1, 64)
    ),
    "gru --shape 3x5 --hidden 9 --backward": lambda: train(jitgen.GRU(64, 9), ones(3, 5, 64)),
    "rnn --shape 3x5 --hidden 9 --dtype s8": lambda: jitgen.RNN(64, 9, dtype="int8")(
        ones(3, 5, 64)
    ),
    "augru --shape 3x5 --hidden 9": lambda: jitgen.AUGRU(64, 9)(
        ones(3, 5, 64), attention=ones(3, 5)
    ),
}


@pytest.mark.parametrize("line", CALLS)
def test_a_shape_gives_the_bytes_that_the_call_runs(dump, line):
    with jitgen.trace() as kernels:
        CALLS[line]()
    codes = [kernel.code for kernel in dict.fromkeys(kernels)]
    assert [dump(f"{line} --format bin --only {n + 1}") for n in range(len(codes))] == codes
    assert b"--only must be" in dump(f"{line} --only {len(codes) + 1}", status=2)


def test_any_level_and_abi_can_be_dumped_and_nothing_runs(dump):
    listing = dump("reduce --shape 100000x10000 --isa sse41 avx512_bf16 --abi windows").decode()
    assert re.findall(r"^; reduce\w+ for (\w+)", listing, re.MULTILINE) == ["sse41", "avx512_bf16"]
    assert ", rcx\n" in listing
    assert jitgen.sum(ones(100, 10000), 1).tolist() == [10000] * 100


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("reduce --axes 0", "needs --shape"),
        ("reduce --shape 3,4", "joined by x"),
        ("reduce --shape 3x4 --axes 2", "out of bounds"),
        ("reduce --shape 0x4", "runs no kernel"),
        ("gru --shape 3", "STEPSxBATCH"),
        ("gru --shape 3x1 --format bin", "--only N"),
        ("mine.py:absent", "no function named 'absent'"),
        ("absent.py:smooth", "No such file"),
        ("mine.py:smooth --args wide", "--args are"),
        ("mine.py:smooth --args 1 2", "takes 1 values"),
    ],
)
def test_a_mistake_gets_one_line(dump, line, message):
    (error,) = dump(line, status=2).decode().splitlines()
    assert message in error


def instructions_after(listing, source):
    """The mnemonics that stand under a line of source, wherever it is shown."""
    blocks = re.findall(rf"; \d+: {re.escape(source)}.*\n((?:  \w{{4}}  .*\n)+)", listing)
    return {line.split()[1] for block in blocks for line in block.splitlines()}


def test_a_listing_names_arguments_and_shows_the_source_and_each_loops_work(dump):
    listing = dump("mine.py:smooth --isa avx2").decode()
    assert re.search(r"\[r\w+\+8] +; address_0\n", listing) and "[rip+f32_3]" in listing
    assert instructions_after(listing, "square = x * x") == {"vmulps"}
    heading, body = re.search(
        r"; loop \(axis 0 vectors\): (.*)\n(?s:(.*?  jl axis_0_vectors\n))", listing
    ).groups()
    count = len(re.findall(r"^  \w{4}  ", body, re.MULTILINE))
    assert heading == f"{count} instructions, 0 multiply-adds, 1 load, 1 store, 0 spills"
    cell = dump("mine.py:leaky --isa avx2 --hidden 16").decode()
    assert "vdivps" in instructions_after(cell, "candidate = np.tanh")
    assert "vfmadd" in " ".join(instructions_after(cell, "return 0.9 * h"))


def test_spills_are_marked_and_counted():
    @jitgen.elementwise
    def crowded(v, x):
        return sum([x + n for n in range(20)][::-1])

    loop = re.search(r"; loop \(.*?  jl \w+\n", crowded.listing("avx2"), re.DOTALL)[0]
    marked = re.findall(r"\[rsp\S*(?:, ymm\d+)? +; (?:spill|reload)\n", loop)
    assert marked and f" {len(marked)} spills" in loop
    assert " 0 spills" in crowded.listing("avx512")


@pytest.mark.skipif(not shutil.which("llvm-mca"), reason="needs LLVM")
def test_llvm_mca_reads_each_inner_loop(dump):
    source = dump("mine.py:smooth --args 9x100 --isa avx2 avx512 --format gas")
    report = subprocess.check_output(["llvm-mca", "-mcpu=skylake-avx512"], input=source).decode()
    regions = re.findall(r"Code Region - (\S+)", report)
    assert regions == ["axis_0", "axis_0_vectors", "_1axis_0", "_1axis_0_vectors"]
    subprocess.run(["as", "--64", "--fatal-warnings", "-o", "k.o"], input=source, check=True)


PROBE = """<script>
const row = [...document.querySelectorAll("div[data-origin]")][0];
row.dispatchEvent(new MouseEvent("mouseover", {bubbles: true}));
const columns = [...document.querySelectorAll("section")];
const boxes = columns.map(c => c.getBoundingClientRect());
const facts = [
  document.title, document.scripts.length, document.images.length,
  performance.getEntriesByType("resource").length,
  boxes.every((box, n) => !n || (box.top == boxes[0].top && box.left >= boxes[n - 1].right - 1)),
  ...columns.map(c => c.querySelector("h2").textContent + ":" + !!c.querySelector(".lit")),
  row.textContent.includes('</span></div><script>document.title = "run"<' + '/script> &'),
];
document.body.textContent = "facts " + facts.join(" ");
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_works_in_a_browser_and_users_text_stays_text(dump, tmp_path):
    page = dump("mine.py:smooth --isa sse41 avx512 --format html").decode()
    (tmp_path / "page.html").write_text(page.replace("</body>", f"{PROBE}</body>"))
    options = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    line = ["chromium", *options.split(), f"--user-data-dir={tmp_path}/profile", "page.html"]
    dom = subprocess.run(line, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "facts smooth 2 0 0 true mine.py:true sse41:true avx512:true true" in dom
