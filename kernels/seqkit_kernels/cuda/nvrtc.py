"""Compile a kernel for a real GPU, which need not be present.

CuPy's own RawKernel is not used, since it always flushes subnormal floats: their logarithm would be minus infinity.
"""

_OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    "--fmad=false",  # only an explicit fma fuses, so inlined copies of a cell round alike
)


def compile_cubin(text: str, architecture: str, *options: str) -> tuple[bytes, str]:
    """The machine code, and what the compiler printed."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(text, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*_OPTIONS, f"--gpu-architecture={architecture}", *options))
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC cannot compile for {architecture}:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def cache_key(text: str, architecture: str) -> str:
    from cupy.cuda import nvrtc

    return repr((nvrtc.getVersion(), _OPTIONS, architecture, text))
