"""From IR to machine code, and from machine code to functions of this process."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from grukit.cpu.codegen import cache as store
from grukit.cpu.codegen.ir import Module
from grukit.cpu.codegen.target import Target, host

_lock = threading.RLock()
_lasting: dict[str, "Library"] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target, for_this_process: bool) -> llvm.TargetMachine:
    _initialise()
    kind = llvm.Target.from_triple(target.triple)
    if for_this_process:  # its sections may land far apart
        return kind.create_target_machine(target.cpu, target.features, 2, "default", "jitdefault", jit=True)
    position = "pic" if target.index_bits == 64 or "linux" in target.triple else "static"
    return kind.create_target_machine(target.cpu, target.features, 2, position, "default", abiname=_abi(target))


def _abi(target: Target) -> str:
    """A RISC-V triple does not say which registers pass floats, and a linker refuses objects that differ in it."""
    if not target.architecture.startswith("riscv"):
        return ""
    return ("lp64" if target.index_bits == 64 else "ilp32") + next((each for each in "df" if target.has(each)), "")


def generated(target: Target, emit: Callable[[], Any]) -> str:
    with Module(target) as module:
        emit()
    return str(module)


def object_code(source: str, target: Target, for_this_process: bool = False) -> bytes:
    with _lock:
        machine = _machine(target, for_this_process)
        given = llvm.create_context()  # one for each module, so that its constants and types go with it
        with llvm.parse_assembly(source, given) as module:
            module.data_layout = str(machine.target_data)
            module.verify()
            _optimise(module, machine, target)
            return bytes(machine.emit_object(module))


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine, target: Target) -> None:
    """The generators unroll and tile by themselves, so a few cheap passes do, except where each byte of code counts."""
    options = llvm.create_pipeline_tuning_options()
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    if target.compact:
        passes = builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
    passes.run(module, builder)


class Library:
    """Kernels, from the cache or newly compiled, loaded into this process."""

    def __init__(self, description: str, target: Target, emit: Callable[[], Any]) -> None:
        """`description` must determine what `emit` writes: it is the key in the cache."""
        key = store.key(f"{description} {target!r} {llvm.llvm_version_info}")
        self._addresses: dict[str, int] = {}
        with _lock:
            code = store.read(key)
            if code is None:
                code = object_code(generated(target, emit), target, for_this_process=True)
                store.write(key, code)
            # llvmlite's own memory manager, its default on Arm, aborts on an object that is added like this.
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(host(), True), use_lmm=False)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    @staticmethod
    def lasting(description: str, emit: Callable[[], Any]) -> "Library":
        """The process's one library of this description. It is never unloaded, so its addresses may be kept."""
        if library := _lasting.get(description):  # without waiting for another thread's compilation
            return library
        with _lock:
            if description not in _lasting:
                _lasting[description] = Library(description, host(), emit)
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(_lasting[description]))
            return _lasting[description]

    def address(self, name: str) -> int:
        if name not in self._addresses:
            with _lock:
                self._addresses[name] = self._engine.get_function_address(name)
        return self._addresses[name]
