"""Run the Python code blocks of a Markdown page of the documentation."""

import doctest
import re
import sys
import types

# Matches a fenced `python` or `pycon` code block, and captures its language and its source.
PYTHON_BLOCK_PATTERN = re.compile(r"^```(python|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_page(page, monkeypatch):
    """Run the code blocks of the file at path `page` in one new module, and return that module.

    A `pycon` block runs as a doctest, so its printed output is checked.
    """
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for language, source in PYTHON_BLOCK_PATTERN.findall(page.read_text()):
        if language == "python":
            exec(compile(source, page.name, "exec"), vars(module))
            continue
        examples = doctest.DocTestParser().get_doctest(
            source, vars(module), page.name, filename=None, lineno=0
        )
        runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
        assert runner.run(examples, clear_globs=False).failed == 0
        # A doctest runs in a copy of the globals, and later blocks need the names that it defines.
        vars(module).update(examples.globs)
    return module
