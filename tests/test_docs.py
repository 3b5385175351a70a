"""The manual's programs run, its links lead somewhere, and its reference is complete and current.

A Python block after the line `<!-- ranks: 2 4 -->` is a whole program, which runs on 2 and on 4 CPU
ranks. One after `<!-- not run: why -->` must only parse. A page's other blocks run in order, in one
namespace, without a process group.
"""

import ast
import collections
import contextlib
import io
import os
import re
import textwrap
from pathlib import Path

import pytest
import torch.distributed as dist

from docs import update_reference
from tests.backends import on
from tests.ranks import RanksFailed

ROOT = Path(__file__).parent.parent
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "benchmarks" / "README.md", *MANUAL]
BLOCK = re.compile(
    r"(<!-- (?P<kind>not run|ranks): (?P<detail>\S[^\n]*) -->\s*?)?"
    r"^ *```python[^\n]*\n(?P<code>.*?)^ *```",
    re.MULTILINE | re.DOTALL,
)

Block = collections.namedtuple("Block", "page kind detail code")


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks_of(page, kind):
    """Their code is moved down, so that tracebacks give the page's own line numbers."""
    text, found = page.read_text(), []
    for match in BLOCK.finditer(text):
        code = "\n" * text.count("\n", 0, match.start("code")) + textwrap.dedent(match["code"])
        found.append(Block(str(page), match["kind"], match["detail"], code))
    return [block for block in found if block.kind == kind]


def execute(env, blocks, folder, port):
    """Starts from what torchrun gives a process: its variables, and no process group."""
    env.barrier()
    dist.destroy_process_group()
    rank, size = str(env.rank), str(env.num_ranks)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    names = {"__name__": "__main__"}
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        for block in blocks:
            exec(compile(block.code, block.page, "exec"), names)
    return printed.getvalue()


def run(ranks, num_ranks, blocks, folder):
    """What each rank prints. The ranks are new, since a program owns its process."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with ranks.throwaway(num_ranks, environ={"CUDA_VISIBLE_DEVICES": ""}) as new:
        return new.run(execute, num_ranks, blocks, folder, store.port)


@on("cpu")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page, None)], ids=name_of)
def test_the_examples_run(ranks, page, tmp_path):
    run(ranks, 1, blocks_of(page, None), tmp_path)


def prints_what_the_page_shows(printed, block, rerun):
    assert printed[1] == ""
    assert f" first.py\n{printed[0]}```" in Path(block.page).read_text()


def checks_itself(printed, block, rerun):
    assert re.search(r"assert (got\.tokens|ep\.router_stats)", block.code)


def trains_as_with_unsplit_experts(printed, block, rerun):
    split, unsplit = (
        [[float(loss) for loss in re.findall(r"loss (\S+)", text)] for text in texts]
        for texts in (printed, rerun('ep_group=grid["ep"]', "ep_group=None"))
    )
    for losses, expected in zip(split, unsplit, strict=True):
        assert losses[-1] < 0.9 * losses[0]
        assert losses == pytest.approx(expected, abs=0.01)


def decodes_as_with_unsplit_experts(printed, block, rerun):
    alone = block.code.replace("ep_group=group", "ep_group=None")
    alone = alone.replace(", ep.use_dispatcher(model, decoder)", "")
    assert "use_dispatcher" not in alone
    assert printed == rerun(block.code, alone)
    longest = [max(len(row) - row.count(0) for row in ast.literal_eval(text)) for text in printed]
    assert longest == [4, 8], "rank 1 should go on after rank 0 has finished"


CHECKS = {
    "getting-started.md": prints_what_the_page_shows,
    "concepts.md": checks_itself,
    "balancing.md": checks_itself,
    "training.md": trains_as_with_unsplit_experts,
    "inference.md": decodes_as_with_unsplit_experts,
}
PROGRAMS = [
    pytest.param(block, int(size), id=f"{page.stem}-{number}-on-{size}")
    for page in PAGES
    for number, block in enumerate(blocks_of(page, "ranks"), 1)
    for size in block.detail.split()
]


@on("cpu")
@pytest.mark.parametrize(("block", "num_ranks"), PROGRAMS)
def test_the_programs_run_on_several_ranks(ranks, block, num_ranks, tmp_path):
    def rerun(old, new):
        assert old in block.code
        return run(ranks, num_ranks, [block._replace(code=block.code.replace(old, new))], tmp_path)

    CHECKS[Path(block.page).name](run(ranks, num_ranks, [block], tmp_path), block, rerun)


def test_the_other_blocks_parse():
    blocks = [block for page in PAGES for block in blocks_of(page, "not run")]
    assert blocks
    for block in blocks:
        ast.parse(block.code, block.page)


@on("cpu")
def test_a_broken_example_is_caught(ranks, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nzero = 0\n```\n"
        "<!-- not run: needs a cluster -->\n```python\nzero = 1\n```\n"
        "```python\n1 / zero\n```\n"
    )
    with pytest.raises(RanksFailed, match=r'(?s)page\.md", line 9.*ZeroDivisionError'):
        run(ranks, 1, blocks_of(page, None), tmp_path)


def prose_of(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors_of(page):
    """As GitHub makes them from the headings, numbering those that repeat."""
    seen = collections.Counter()
    for heading in re.findall(r"(?m)^#+ (.*)", prose_of(page)):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def links_of(page):
    return re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(page))


def broken_links(page):
    for link in links_of(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link


def test_the_links_resolve():
    assert [(name_of(page), link) for page in PAGES for link in broken_links(page)] == []


def test_a_broken_link_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `A` b's\n```sh\n# c\n```\n[1](#a-bs) [2](page.md#c) [3](gone.md) [4](https://a.invalid)"
    )
    assert list(broken_links(page)) == ["page.md#c", "gone.md"]


def test_the_readme_links_to_every_page():
    assert set(MANUAL) - {ROOT / link for link in links_of(ROOT / "README.md")} == set()


def test_the_files_that_internals_names_exist():
    names = re.findall(r"`(\w[\w/]*(?:/|\.py|\.cu|\.cpp))`", prose_of(ROOT / "docs/internals.md"))
    assert "modules/layer.py" in names
    folders = ROOT, ROOT / "ep_layers"
    assert [name for name in names if not any((each / name).exists() for each in folders)] == []


def test_a_gap_in_a_docstring_is_caught():
    def function(explained, forgotten) -> int:
        """Do something.

        Args:
            explained: This one exists.
            removed: This one does not.
        """

    assert update_reference.gaps(function) == ["forgotten", "removed", "the result"]


def test_the_reference_explains_every_argument():
    text = "".join(page.read_text() for page in MANUAL)
    modules = [name for _, kind, name, _ in update_reference.PART.findall(text) if kind == "api"]
    objects = [each for name in modules for each in update_reference.public_objects(name)]
    assert {"EPMoELayer.forward", "deep_ep.Buffer.capture"} <= {name for name, _, _ in objects}
    gaps = {name: update_reference.gaps(value) for name, value, _ in objects}
    assert {name: missing for name, missing in gaps.items() if missing} == {}


def test_the_reference_is_current():
    for page in MANUAL:
        text = page.read_text()
        assert text == update_reference.updated(text), "run python docs/update_reference.py"
