"""A batch of small loops on CPU: chunk by chunk, with the members on the last axis, where SIMD reaches them."""
