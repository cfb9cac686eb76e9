"""Lets a trace go on where a model asks whether a package is installed.

Dynamo would end its graph there, which in ESMFold is between the scores and their softmax. What is
installed is taken to stay so.
"""

import contextlib
import dis
import importlib.metadata
import importlib.util
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._dynamo import exc, symbolic_convert
from torch._dynamo.variables import (
    ConstantVariable,
    SkipFunctionVariable,
    UserDefinedObjectVariable,
)

_PROBES = (importlib.util.find_spec, importlib.metadata.metadata, importlib.metadata.version)
_call_skipped = SkipFunctionVariable.call_function
_import_name = symbolic_convert.InstructionTranslatorBase.IMPORT_NAME


def _call(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.value in _PROBES and not kwargs and all(x.is_python_constant() for x in args):
        with contextlib.suppress(ImportError):
            answer = function.value(*(x.as_python_constant() for x in args))
            is_plain = ConstantVariable.is_literal(answer)
            return (ConstantVariable.create if is_plain else UserDefinedObjectVariable)(answer)
    return _call_skipped(function, tx, args, kwargs)


def _import(tx: Any, instruction: Any) -> None:
    try:
        _import_name(tx, instruction)
    except exc.Unsupported as error:
        if not isinstance(error.__context__, ModuleNotFoundError):
            raise
        error.remove_from_stats()
        exc.raise_observed_exception(ModuleNotFoundError, tx, args=[*error.__context__.args])


@contextlib.contextmanager
def package_probes_answered() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(SkipFunctionVariable, "call_function", _call))
        for translator in (
            symbolic_convert.InstructionTranslator,
            symbolic_convert.InliningInstructionTranslator,
        ):
            table = [*translator.dispatch_table]
            table[dis.opmap["IMPORT_NAME"]] = _import
            patches.enter_context(mock.patch.object(translator, "dispatch_table", table))
        yield
