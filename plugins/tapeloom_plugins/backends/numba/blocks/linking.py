"""Turning LLVM assembly into machine code that lasts as long as its address is held."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from llvmlite import binding

from tapeloom.extend import delaying_forks
from tapeloom_plugins.backends.numba.blocks import target
from tapeloom_plugins.backends.numba.blocks.cache import cached_code

FUNCTION_NAME = "formula"
TO_REGISTERS = "sroa", "simplify_cfg"
"""The passes that move small arrays from the stack into registers."""
TIDY_LOOPS = "instruction_combine", "loop_rotate", "new_gvn", "simplify_cfg"
"""Those that make loops quick to enter. LLVM's whole pipeline takes longer, and gains no more."""
# All that decides the machine code, but for the assembly. This file has LLVM's settings.
_TOOLS = (
    f"{binding.llvm_version_info} {binding.get_process_triple()} {target.NAME} {target.FEATURES} "
    f"{Path(__file__).read_bytes()!r}"
)


class CodeAddress(int):
    """The address of machine code, which is freed with this object.

    A `Program` keeps those in its jobs. Whoever copies one into an array must keep it as well.
    """

    engine: binding.ExecutionEngine


def _new_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=target.NAME, features=target.FEATURES, opt=2, jit=True
    )


# A machine that has generated code holds most of a megabyte, so one generates it all. An engine
# must own a machine too, but only loads the result.
_generator = functools.cache(_new_machine)


def _object_code(assembly: str, passes: Sequence[str]) -> bytes:
    with binding.create_context() as context, binding.parse_assembly(assembly, context) as module:
        module.data_layout = str(_generator().target_data)
        if passes:
            manager, options = binding.ModulePassManager(), binding.PipelineTuningOptions()
            for name in passes:
                getattr(manager, f"add_{name}_pass")()
            manager.run(module, binding.PassBuilder(_generator(), options))
            try:
                module.verify()
            except RuntimeError:
                # Where parts of a vector are stored out of order, LLVM 22's SROA can use a value
                # before it is made. Generating code from that would end the process.
                return _object_code(assembly, ())
        return bytes(_generator().emit_object(module))


@functools.lru_cache(256)
def machine_code(assembly: str, passes: tuple[str, ...] = ()) -> CodeAddress:
    """Compile a module, and return the address of its function called `FUNCTION_NAME`."""
    return code_by_key(assembly, lambda: assembly, passes)


def code_by_key(key: str, write: Callable[[], str], passes: tuple[str, ...] = ()) -> CodeAddress:
    """Do as `machine_code` does, but `write` the assembly only if `key` is new to the cache."""
    with delaying_forks():
        code = cached_code(f"{_TOOLS} {passes} {key}", lambda: _object_code(write(), passes))
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine())
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        address = CodeAddress(engine.get_function_address(FUNCTION_NAME))
    address.engine = engine
    return address
