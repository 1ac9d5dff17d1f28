"""Turning LLVM assembly into machine code that lasts as long as its address is held."""

import functools
from pathlib import Path

from llvmlite import binding

from tapeloom.extend import delaying_forks
from tapeloom_plugins.backends.numba.blocks import target
from tapeloom_plugins.backends.numba.blocks.cache import cached_code

FUNCTION_NAME = "formula"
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


def _object_code(assembly: str, optimise: bool) -> bytes:
    with binding.create_context() as context, binding.parse_assembly(assembly, context) as module:
        module.data_layout = str(_generator().target_data)
        if optimise:
            passes, options = binding.ModulePassManager(), binding.PipelineTuningOptions()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, binding.PassBuilder(_generator(), options))
            try:
                module.verify()
            except RuntimeError:
                # Where parts of a vector are stored out of order, LLVM 22's SROA can use a value
                # before it is made. Generating code from that would end the process.
                return _object_code(assembly, False)
        return bytes(_generator().emit_object(module))


@functools.lru_cache(256)
def machine_code(assembly: str, *, optimise: bool = False) -> CodeAddress:
    """Compile a module, and return the address of its function called `FUNCTION_NAME`.

    With `optimise`, small arrays on the stack are first moved into registers.
    """
    with delaying_forks():
        key = f"{_TOOLS} {optimise} {assembly}"
        code = cached_code(key, lambda: _object_code(assembly, optimise))
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine())
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        address = CodeAddress(engine.get_function_address(FUNCTION_NAME))
    address.engine = engine
    return address
