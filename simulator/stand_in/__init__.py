"""Makes torch and upstream Triton look like torch_npu and triton-ascend. Each module's `install` undoes itself."""
