"""int8 and int4 weights for MatMulNBits."""
