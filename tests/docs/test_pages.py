"""The manual's links lead somewhere, and its code is that of the examples."""

import re

import pytest

from harness.service import REPOSITORY

PAGES = sorted(p for name in ("*", "docs/**/*", "design/*") for p in REPOSITORY.glob(f"{name}.md"))


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def code_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.S)


def example(name):
    return (REPOSITORY / f"examples/{name}.py").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_each_trainer_is_shown_with_lines_of_its_example():
    names = "lightning", "transformers", "accelerate", "ray_train", "fsdp"
    for name, diff in zip(names, code_in("trainers.md", "diff"), strict=True):
        added = {line[1:].strip() for line in diff.splitlines() if line[:1] == "+"}
        assert added
        assert added <= {line.strip() for line in example(f"with_{name}").splitlines()}


@pytest.mark.parametrize(
    ("page", "names"),
    [("own-script.md", ["hook"]), ("walkthroughs/my-script.md", ["optimizer"])],
)
def test_a_diff_leads_from_the_ddp_example_to_another(page, names):
    for name, diff in zip(names, code_in(page, "diff"), strict=True):
        for left_out, script in ("-", f"with_{name}"), ("+", "with_ddp"):
            lines = {line[1:] for line in diff.splitlines() if line[:1] != left_out}
            assert lines <= set(example(script).splitlines())


def test_the_docs_show_the_examples_as_they_are():
    assert example("own_method") in code_in("methods.md", "python")
    assert code_in("walkthroughs/my-script.md", "python")[0] in example("with_checkpoints")
    assert code_in("walkthroughs/machines-anywhere.md", "python")[0] in example("with_sites")
