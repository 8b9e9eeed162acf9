"""`setup` is reused only if all that it could have read is the same."""

import pytest

from tests.support.jobs import Node
from tests.support.wheels import make_wheel

pytestmark = pytest.mark.slow


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "node")


def test_another_projects_code_or_variables_get_their_own_setup(node):
    def run(code, model):
        setup = "echo built; cp -r . $BURSTLANE_SETUP_DIR/pkg; echo $MODEL >$BURSTLANE_SETUP_DIR/w"
        show = "cd $BURSTLANE_SETUP_DIR; cat pkg/src/model.py w"
        return node.run(show, {"src/model.py": f"{code}\n"}, {"MODEL": model}, setup=setup).lines

    assert run("A", "small") == ["built", "A", "small"]
    assert run("B", "small") == ["built", "B", "small"]
    assert run("A", "large") == ["built", "A", "large"]
    assert run("A", "small") == ["A", "small"]


def test_a_tasks_own_variables_are_hidden_unless_its_scripts_name_them(node):
    show = "cat $BURSTLANE_SETUP_DIR/seen"
    files = {"setup.sh": "echo task $BURSTLANE_TASK >$BURSTLANE_SETUP_DIR/seen"}
    assert [node.run(show, files, setup="sh setup.sh").log for _ in "12"] == [
        "task 1\n",
        "task 2\n",
    ]
    seen = node.run(show, setup="env >$BURSTLANE_SETUP_DIR/seen").log
    assert "BURSTLANE_TEAM=" in seen and "BURSTLANE_TASK" not in seen


def test_what_it_did_to_the_working_folder_is_there_for_each_task(node):
    setup = "echo built; mkdir -p logs build; cp a.c build/a.out; rm old"
    script = "ls -d *; cat build/a.out"
    first, second = (node.run(script, {"a.c": "a\n", "old": ""}, setup=setup) for _ in "12")
    assert second.lines == ["a.c", "build", "logs", "a"] == first.lines[1:]


def test_a_result_that_points_into_the_working_folder_is_not_shared(node):
    for _ in "12":
        setup, script = "ln -s $PWD $BURSTLANE_SETUP_DIR/editable", "cat $BURSTLANE_SETUP_DIR/*/a"
        assert node.run(f"echo $BURSTLANE_TASK >a; {script}", setup=setup).lines == [_]


@pytest.mark.parametrize("way", ["dataset", "paths"])
def test_it_runs_again_when_the_data_that_it_can_read_changes(node, tmp_path, way):
    (data := tmp_path / "data").mkdir()
    dataset = {"variable": "BURSTLANE_DATASET_D", "name": "d", "source": str(data), "cache": None}
    keys = {"datasets": [dataset]} if way == "dataset" else {"paths": [str(data)]}
    keys["setup"] = f"cp {data}/words $BURSTLANE_SETUP_DIR"
    for words in ("old", "newer"):
        (data / "words").write_text(words)
        assert node.run("cat $BURSTLANE_SETUP_DIR/words", **keys).lines == [words]


def test_a_tag_may_have_moved_so_only_one_workloads_tasks_share(node):
    keys = {"image": "trainer:latest", "setup": "echo built; mkdir $BURSTLANE_SETUP_DIR/made"}
    logs = [node.run("true", workload=name, **keys).log for name in ("a", "a", "b")]
    assert logs == ["built\n", "", "built\n"]


def test_what_pip_put_under_its_prefix_can_be_imported(node, tmp_path):
    wheel = make_wheel(tmp_path, "tools", "1.0")
    setup = f"python -m zipfile -e {wheel} $BURSTLANE_SETUP_DIR/lib/python3/site-packages"
    assert node.run("python -c 'import tools; tools.main()'", setup=setup).lines == ["tools 1.0"]


def test_a_failed_line_of_setup_is_named_and_older_work_keeps_its_rules(node):
    setup = "echo one\ncat absent | tee log\necho three"
    failed = node.run("echo ran", setup=setup)
    assert failed.error.endswith("`setup` exited with code 1 at line 2: cat absent | tee log")
    assert node.run("false\necho ran", setup=setup, strict=False).lines[-2:] == ["three", "ran"]
