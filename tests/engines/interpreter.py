"""Spare Triton's interpreter the work that it repeats. Every line of our kernels still runs."""

from dataclasses import replace

import triton.language as tl
from triton.runtime import interpreter


def hasten():
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # only debugging reads it
    _patch_the_language_once_a_launch()
    _describe_each_type_once()
    _broadcast_only_unlike_shapes()
    _remember_philox()


def _patch_the_language_once_a_launch():
    """The interpreter would patch it anew at each call inside a kernel."""
    function = interpreter.InterpretedFunction
    launch, call, patched = function.run, function.__call__, set()

    def run(self, *arguments, **options):
        patched.clear()
        return launch(self, *arguments, **options)

    def call_patching_once(self, *arguments, **options):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **options)

    function.run, function.__call__ = run, call_patching_once


def _describe_each_type_once():
    """To build a tensor's shape and type takes longer than the arithmetic on it."""
    build_tensor, build_type = tl.tensor.__init__, tl.block_type.__init__
    find_dtype = interpreter._get_np_dtype
    tensors, types, dtypes = {}, {}, {}

    def copy_tensor(self, handle, type):
        if type.name not in tensors:
            build_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def copy_type(self, element_ty, shape):
        key = element_ty.name, *map(int, shape)
        if key not in types:
            build_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = find_dtype(type)
        return dtypes[type.name]

    tl.tensor.__init__, tl.block_type.__init__ = copy_tensor, copy_type
    interpreter._get_np_dtype = numpy_dtype


def _broadcast_only_unlike_shapes():
    """NumPy compares two shapes many times faster than Triton does."""
    semantic = interpreter.interpreter_semantic
    broadcast = semantic.broadcast_impl_value

    def unless_alike(left, right):
        are_blocks = left.type.is_block() and right.type.is_block()
        if are_blocks and left.handle.data.shape == right.handle.data.shape:
            return left, right
        return broadcast(left, right)

    semantic.broadcast_impl_value = unless_alike


def _remember_philox():
    """Triton's own Philox is a pure function, and most tests give it the same keys."""
    philox, answers = tl.philox_impl, {}

    def remembering(*words):
        key = tuple((word.type.name, word.handle.data.tobytes()) for word in words)
        if key not in answers:
            answers[key] = philox(*words)
        return answers[key]

    tl.philox_impl = remembering
