; Python calls `enter` with its lock held, and raises any exception that a call back from the kernel has left.
; `mode` and `set_mode` read and write the processor's floating-point mode, and `flushing` gives the one of XLA's threads.

@never = private constant i8 0  ; Its caller keeps each call short, so Ctrl-C need not stop one.
@three_words = private constant [4 x i8] c"KKK\00"

declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare void @Py_DecRef(ptr)

; The frame begins with Python's own floating-point mode, and the state of its thread.
define internal void @leave_python(ptr %frame) {
  %mode = call i64 @mode()
  store i64 %mode, ptr %frame
  %thread = call ptr @PyEval_SaveThread()
  %thread.at = getelementptr i8, ptr %frame, i64 8
  store ptr %thread, ptr %thread.at
  %flushing = call i64 @flushing(i64 %mode)
  call void @set_mode(i64 %flushing)
  ret void
}

define internal void @return_to_python(ptr %frame) {
  %mode = load i64, ptr %frame
  call void @set_mode(i64 %mode)
  %thread.at = getelementptr i8, ptr %frame, i64 8
  %thread = load ptr, ptr %thread.at
  call void @PyEval_RestoreThread(ptr %thread)
  ret void
}

; Any result but null ends the kernel.
define internal ptr @call_python(ptr %function, ptr %frame, i64 %number, ptr %pointers) {
  call void @return_to_python(ptr %frame)
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %function, ptr @three_words, ptr %frame, i64 %number, ptr %pointers)
  call void @Py_DecRef(ptr %result)
  call void @leave_python(ptr %frame)
  %raised = icmp eq ptr %result, null
  %error = select i1 %raised, ptr %frame, ptr null
  ret ptr %error
}

define void @enter(ptr %frame, ptr %calls) {
  call void @leave_python(ptr %frame)
  call ptr @kernel(ptr %frame, ptr @call_python, ptr %calls, ptr null, i64 0, ptr null, ptr @never) noinline
  call void @return_to_python(ptr %frame)
  ret void
}
