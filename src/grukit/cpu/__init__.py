"""From a plan to machine code, through LLVM."""
