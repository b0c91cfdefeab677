"""The generated operators under other libraries' names, signatures and result shapes: `fla`, `torch_npu` and `cann`."""
