; The FFI handler behind every kernel. The offsets are those of `xla/ffi/api/c_api.h`, version 0.3.

; Its kernel, its Python function, its workers, and whether XLA has released it. In a launch, the last is the flag that
; stops it.
%Instance = type { ptr, ptr, i64, ptr }
%Job = type { i64, i64, i64, i64, ptr, ptr }  ; members claimed, gate, workers begun, references, frame, instance
%Pieces = type { <3 x ptr>, <3 x i64>, i64, ptr }  ; arrays, their steps, count, routine
%Interrupts = type { ptr, i64, i32, i32, [4096 x i8], i64, i32 }  ; as in `interrupts.py`

@PyExc_KeyboardInterrupt = external global ptr
@type_id = global i64 0
@load = global ptr null
@describe = global ptr null
@interrupts = global %Interrupts zeroinitializer
@three_numbers = private constant [4 x i8] c"KKK\00"
@one_object = private constant [4 x i8] c"(O)\00"
; By `XLA_FFI_DataType`, the bytes of a bool, an integer, a float or a complex number. Type 11 is the first with a NaN.
@type_bytes = private constant [32 x i8] c"\00\01\01\02\04\08\01\02\04\08\00\04\08\00\00\08\00\00\10\00\00\00\00\00\00\00\00\00\00\00\00\00"
@interrupted = private constant [19 x i8] c"\0AKeyboardInterrupt\00"

declare ptr @calloc(i64, i64)
declare i64 @pthread_self()
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare i32 @sigaction(i32, ptr, ptr)
declare i64 @write(i32, ptr, i64)
declare void @free(ptr)
declare i32 @usleep(i32)
declare ptr @PyBytes_AsString(ptr)
declare void @PyErr_Clear()
declare i32 @PyErr_ExceptionMatches(ptr)
declare void @PyErr_SetInterrupt()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_NormalizeException(ptr, ptr, ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare void @Py_DecRef(ptr)

define internal ptr @field(ptr %base, i64 %offset) {
  %at = getelementptr i8, ptr %base, i64 %offset
  %value = load ptr, ptr %at
  ret ptr %value
}

; Call the API's function at `offset`, with arguments that begin with their size, no extension and the context.
define internal ptr @api(ptr %frame, i64 %offset, ptr %arguments, i64 %size) {
  %context = call ptr @field(ptr %frame, i64 24)
  store i64 %size, ptr %arguments
  %extension.at = getelementptr i8, ptr %arguments, i64 8
  store ptr null, ptr %extension.at
  %context.at = getelementptr i8, ptr %arguments, i64 16
  store ptr %context, ptr %context.at
  %api = call ptr @field(ptr %frame, i64 16)
  %function = call ptr @field(ptr %api, i64 %offset)
  %error = call ptr %function(ptr %arguments)
  ret ptr %error
}

define internal ptr @failure(ptr %frame, ptr %message) {
  %arguments = alloca [4 x i64]
  store <4 x i64> <i64 32, i64 0, i64 0, i64 13>, ptr %arguments, align 8
  %message.at = getelementptr i8, ptr %arguments, i64 16
  store ptr %message, ptr %message.at
  %api = call ptr @field(ptr %frame, i64 16)
  %function = call ptr @field(ptr %api, i64 48)
  %error = call ptr %function(ptr %arguments)
  ret ptr %error
}

; Python's present exception, as an error of XLA's. Only a second Ctrl-C can keep it from being described.
define internal ptr @exception(ptr %frame) {
start:
  %type.at = alloca ptr
  %value.at = alloca ptr
  %trace.at = alloca ptr
  call void @PyErr_Fetch(ptr %type.at, ptr %value.at, ptr %trace.at)
  call void @PyErr_NormalizeException(ptr %type.at, ptr %value.at, ptr %trace.at)
  %type = load ptr, ptr %type.at
  %value = load ptr, ptr %value.at
  %trace = load ptr, ptr %trace.at
  %describe = load ptr, ptr @describe
  %bytes = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %describe, ptr @one_object, ptr %value)
  %described = icmp ne ptr %bytes, null
  br i1 %described, label %read, label %create
read:
  %text = call ptr @PyBytes_AsString(ptr %bytes)
  br label %create
create:
  %message = phi ptr [@interrupted, %start], [%text, %read]
  %error = call ptr @failure(ptr %frame, ptr %message)
  call void @PyErr_Clear()
  call void @Py_DecRef(ptr %bytes)
  call void @Py_DecRef(ptr %type)
  call void @Py_DecRef(ptr %value)
  call void @Py_DecRef(ptr %trace)
  ret ptr %error
}

; A callback of ctypes would swallow a Ctrl-C that struck before its first line. For Ctrl-C this gives `@interrupted`.
define internal ptr @python(ptr %function, ptr %frame, i64 %number, ptr %pointers) {
start:
  %lock = call i32 @PyGILState_Ensure()
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %function, ptr @three_numbers, ptr %frame, i64 %number, ptr %pointers)
  %raised = icmp eq ptr %result, null
  br i1 %raised, label %examine, label %done
examine:
  %kind = load ptr, ptr @PyExc_KeyboardInterrupt
  %matches = call i32 @PyErr_ExceptionMatches(ptr %kind)
  %other = icmp eq i32 %matches, 0
  br i1 %other, label %fail, label %clear
clear:
  call void @PyErr_Clear()
  br label %done
fail:
  %exception = call ptr @exception(ptr %frame)
  br label %done
done:
  %error = phi ptr [null, %start], [%exception, %fail], [@interrupted, %clear]
  call void @Py_DecRef(ptr %result)
  call void @PyGILState_Release(i32 %lock)
  ret ptr %error
}

; XLA first calls a handler to ask for its version.
define internal i1 @answered(ptr %frame) {
  %extension = call ptr @field(ptr %frame, i64 8)
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %look, label %no
look:
  %kind.at = getelementptr i8, ptr %extension, i64 8
  %kind = load i32, ptr %kind.at
  %asked = icmp eq i32 %kind, 1
  br i1 %asked, label %answer, label %no
answer:
  %metadata = call ptr @field(ptr %extension, i64 24)
  %version.at = getelementptr i8, ptr %metadata, i64 24
  store <3 x i32> <i32 0, i32 3, i32 0>, ptr %version.at, align 4
  %id = load i64, ptr @type_id
  %id.at = getelementptr i8, ptr %metadata, i64 40
  store i64 %id, ptr %id.at
  ret i1 true
no:
  ret i1 false
}

; Set or get the state that XLA keeps for this call in its executable.
define internal ptr @state(ptr %frame, i64 %offset, ptr %slot) {
  %arguments = alloca [6 x i64]
  %stage.at = getelementptr i8, ptr %arguments, i64 24
  store i64 0, ptr %stage.at
  %id.at = getelementptr i8, ptr %arguments, i64 32
  store ptr @type_id, ptr %id.at
  %state.at = getelementptr i8, ptr %arguments, i64 40
  %old = load ptr, ptr %slot
  store ptr %old, ptr %state.at
  %error = call ptr @api(ptr %frame, i64 %offset, ptr %arguments, i64 48)
  %new = load ptr, ptr %state.at
  store ptr %new, ptr %slot
  ret ptr %error
}

define ptr @instantiate(ptr %frame) {
  %slot = alloca ptr
  %answered = call i1 @answered(ptr %frame)
  br i1 %answered, label %done, label %load
load:
  store ptr null, ptr %slot
  %loader = load ptr, ptr @load
  %error = call ptr @python(ptr %loader, ptr %frame, i64 0, ptr %slot)
  %failed = icmp ne ptr %error, null
  br i1 %failed, label %fail, label %keep
keep:
  %refused = call ptr @state(ptr %frame, i64 104, ptr %slot)
  ret ptr %refused
fail:
  %stopped = icmp eq ptr %error, @interrupted
  br i1 %stopped, label %stop, label %pass
stop:
  call void @PyErr_SetInterrupt()
  %failure = call ptr @failure(ptr %frame, ptr @interrupted)
  ret ptr %failure
pass:
  ret ptr %error
done:
  ret ptr null
}

define void @release(ptr %instance) {
  %released = getelementptr %Instance, ptr %instance, i64 0, i32 3
  store atomic i64 1, ptr %released release, align 8
  ret void
}

define internal ptr @run(ptr %frame, ptr %instance, ptr %counter, i64 %worker) {
  %kernel = call ptr @field(ptr %instance, i64 0)
  %calls = call ptr @field(ptr %instance, i64 8)
  %stop = call ptr @field(ptr %instance, i64 24)
  %error = call ptr %kernel(ptr %frame, ptr @python, ptr %calls, ptr %counter, i64 %worker, ptr @divide, ptr %stop)
  ret ptr %error
}

define internal void @leave(ptr %job) {
  %references = getelementptr %Job, ptr %job, i64 0, i32 3
  %before = atomicrmw sub ptr %references, i64 1 acq_rel
  %last = icmp eq i64 %before, 1
  br i1 %last, label %free, label %done
free:
  call void @free(ptr %job)
  br label %done
done:
  ret void
}

; The gate is twice the number of tasks inside, plus 1 once it is shut. A task that comes later does nothing.
define internal void @task(ptr %job) {
  %gate = getelementptr %Job, ptr %job, i64 0, i32 1
  %before = atomicrmw add ptr %gate, i64 2 acq_rel
  %shut = trunc i64 %before to i1
  br i1 %shut, label %done, label %work
work:
  %begun = getelementptr %Job, ptr %job, i64 0, i32 2
  %others = atomicrmw add ptr %begun, i64 1 monotonic
  %worker = add i64 %others, 1
  %frame = call ptr @field(ptr %job, i64 32)
  %instance = call ptr @field(ptr %job, i64 40)
  call ptr @run(ptr %frame, ptr %instance, ptr %job, i64 %worker)
  br label %done
done:
  atomicrmw sub ptr %gate, i64 2 acq_rel
  call void @leave(ptr %job)
  ret void
}

; The caller works too, and waits only for tasks that have begun: the pool may run them late, or inline.
define internal void @share(ptr %frame, ptr %instance, ptr %job, i64 %workers) {
start:
  %arguments = alloca [5 x i64]
  %references = getelementptr %Job, ptr %job, i64 0, i32 3
  store i64 %workers, ptr %references
  %frame.at = getelementptr %Job, ptr %job, i64 0, i32 4
  store ptr %frame, ptr %frame.at
  %instance.at = getelementptr %Job, ptr %job, i64 0, i32 5
  store ptr %instance, ptr %instance.at
  %task.at = getelementptr i8, ptr %arguments, i64 24
  store ptr @task, ptr %task.at
  %job.at = getelementptr i8, ptr %arguments, i64 32
  store ptr %job, ptr %job.at
  br label %schedule
schedule:
  %i = phi i64 [1, %start], [%next, %schedule]
  call ptr @api(ptr %frame, i64 136, ptr %arguments, i64 40)
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %workers
  br i1 %more, label %schedule, label %work
work:
  call ptr @run(ptr %frame, ptr %instance, ptr %job, i64 0)
  %gate = getelementptr %Job, ptr %job, i64 0, i32 1
  atomicrmw or ptr %gate, i64 1 acq_rel
  br label %wait
wait:
  %spins = phi i64 [0, %work], [%spun, %spin], [%spun, %sleep]
  %inside = load atomic i64, ptr %gate acquire, align 8
  %empty = icmp eq i64 %inside, 1
  br i1 %empty, label %done, label %spin
spin:
  %spun = add i64 %spins, 1
  %patient = icmp slt i64 %spun, 500000
  br i1 %patient, label %wait, label %sleep
sleep:
  call i32 @usleep(i32 50)
  br label %wait
done:
  call void @leave(ptr %job)
  ret void
}

; The threads of XLA's pool, or 1 if it has none.
define internal i64 @threads(ptr %frame) {
  %arguments = alloca [4 x i64]
  %count = alloca i64
  store i64 1, ptr %count
  %count.at = getelementptr i8, ptr %arguments, i64 24
  store ptr %count, ptr %count.at
  call ptr @api(ptr %frame, i64 144, ptr %arguments, i64 32)
  %threads = load i64, ptr %count
  ret i64 %threads
}

; Run an instance on as many threads as it can use.
define internal ptr @launch(ptr %frame, ptr %instance) {
  %counter = alloca i64
  %most.at = getelementptr %Instance, ptr %instance, i64 0, i32 2
  %most = load i64, ptr %most.at
  %divisible = icmp sgt i64 %most, 1
  br i1 %divisible, label %count, label %alone
count:
  %threads = call i64 @threads(ptr %frame)
  %fewer = icmp slt i64 %threads, %most
  %workers = select i1 %fewer, i64 %threads, i64 %most
  %several = icmp sgt i64 %workers, 1
  br i1 %several, label %allocate, label %alone
allocate:
  %job = call ptr @calloc(i64 1, i64 64)
  %allocated = icmp ne ptr %job, null
  br i1 %allocated, label %together, label %alone
together:
  call void @share(ptr %frame, ptr %instance, ptr %job, i64 %workers)
  ret ptr null
alone:
  store i64 0, ptr %counter
  %error = call ptr @run(ptr %frame, ptr %instance, ptr %counter, i64 0)
  ret ptr %error
}

; It takes the place of a kernel, and runs the routine on one piece after another until none is left.
define internal ptr @pieces(ptr %frame, ptr %python, ptr %work, ptr %counter, i64 %worker, ptr %divide, ptr %stop) {
  %all = load %Pieces, ptr %work
  %pointers = extractvalue %Pieces %all, 0
  %steps = extractvalue %Pieces %all, 1
  %count = extractvalue %Pieces %all, 2
  %routine = extractvalue %Pieces %all, 3
  br label %claim
claim:
  %piece = atomicrmw add ptr %counter, i64 1 monotonic
  %left = icmp slt i64 %piece, %count
  br i1 %left, label %compute, label %done
compute:
  %single = insertelement <3 x i64> poison, i64 %piece, i32 0
  %each = shufflevector <3 x i64> %single, <3 x i64> poison, <3 x i32> zeroinitializer
  %offsets = mul <3 x i64> %each, %steps
  %own = getelementptr i8, <3 x ptr> %pointers, <3 x i64> %offsets
  %result = extractelement <3 x ptr> %own, i32 0
  %first = extractelement <3 x ptr> %own, i32 1
  %second = extractelement <3 x ptr> %own, i32 2
  call void %routine(ptr %result, ptr %first, ptr %second)
  br label %claim
done:
  ret ptr null
}

; A kernel calls this to run a routine of three arrays on `count` pieces of them, which lie i, j and k bytes apart.
define internal void @divide(ptr %x, ptr %y, ptr %z, i64 %i, i64 %j, i64 %k, i64 %count, ptr %routine, ptr %frame) {
  %work = alloca %Pieces
  %instance = alloca %Instance
  %with.x = insertelement <3 x ptr> poison, ptr %x, i32 0
  %with.y = insertelement <3 x ptr> %with.x, ptr %y, i32 1
  %pointers = insertelement <3 x ptr> %with.y, ptr %z, i32 2
  %with.i = insertelement <3 x i64> poison, i64 %i, i32 0
  %with.j = insertelement <3 x i64> %with.i, i64 %j, i32 1
  %steps = insertelement <3 x i64> %with.j, i64 %k, i32 2
  %a = insertvalue %Pieces poison, <3 x ptr> %pointers, 0
  %b = insertvalue %Pieces %a, <3 x i64> %steps, 1
  %c = insertvalue %Pieces %b, i64 %count, 2
  %all = insertvalue %Pieces %c, ptr %routine, 3
  store %Pieces %all, ptr %work
  %d = insertvalue %Instance { ptr @pieces, ptr null, i64 0, ptr null }, ptr %work, 1
  %made = insertvalue %Instance %d, i64 %count, 2
  store %Instance %made, ptr %instance
  call ptr @launch(ptr %frame, ptr %instance)
  ret void
}

; The handler of SIGINT.
define internal void @interrupt(i32 %signal, ptr %info, ptr %context) {
  %current.at = getelementptr %Interrupts, ptr @interrupts, i64 0, i32 2
  %current = load atomic i32, ptr %current.at monotonic, align 4
  %raised = add i32 %current, 1
  %next = and i32 %raised, 4095
  %flag = getelementptr %Interrupts, ptr @interrupts, i64 0, i32 4, i32 %next
  store i8 0, ptr %flag
  store atomic i32 %next, ptr %current.at release, align 4
  %pipe.at = getelementptr %Interrupts, ptr @interrupts, i64 0, i32 3
  %pipe = load i32, ptr %pipe.at
  call i64 @write(i32 %pipe, ptr @interrupted, i64 1)
  %handler = load ptr, ptr @interrupts
  call void %handler(i32 %signal, ptr %info, ptr %context)
  ret void
}

; Put that in front of Python's handler, which each call of `signal.signal` puts back, as a notebook does for each cell.
; It goes in front of no other, which might call it in turn. A `struct sigaction` begins with its handler, or 0 or 1.
define internal void @watch() {
  %action = alloca [32 x i64]
  call i32 @sigaction(i32 2, ptr null, ptr %action)
  %present = load i64, ptr %action
  %pythons = load i64, ptr @interrupts
  %same = icmp eq i64 %present, %pythons
  %callable = icmp ugt i64 %present, 1
  %wanted = and i1 %same, %callable
  br i1 %wanted, label %install, label %done
install:
  store ptr @interrupt, ptr %action
  call i32 @sigaction(i32 2, ptr %action, ptr null)
  br label %done
done:
  ret void
}

; The flag of the run that this launch is a part of. A run's first launch takes the current one.
define internal ptr @flag(ptr %frame) {
  %arguments = alloca [4 x i64]
  call ptr @api(ptr %frame, i64 176, ptr %arguments, i64 32)
  %run.at = getelementptr i8, ptr %arguments, i64 24
  %run = load i32, ptr %run.at
  %last.at = getelementptr %Interrupts, ptr @interrupts, i64 0, i32 1
  %last = load atomic i64, ptr %last.at monotonic, align 8
  %old = bitcast i64 %last to <2 x i32>
  %last.run = extractelement <2 x i32> %old, i32 0
  %current.at = getelementptr %Interrupts, ptr @interrupts, i64 0, i32 2
  %current = load atomic i32, ptr %current.at acquire, align 4
  %half = insertelement <2 x i32> poison, i32 %run, i32 0
  %new = insertelement <2 x i32> %half, i32 %current, i32 1
  %same = icmp eq i32 %run, %last.run
  %known = icmp ne i32 %run, 0
  %goes.on = and i1 %same, %known
  %pair = select i1 %goes.on, <2 x i32> %old, <2 x i32> %new
  %word = bitcast <2 x i32> %pair to i64
  store atomic i64 %word, ptr %last.at monotonic, align 8
  %number = extractelement <2 x i32> %pair, i32 1
  %flag = getelementptr %Interrupts, ptr @interrupts, i64 0, i32 4, i32 %number
  ret ptr %flag
}

; Floats become NaN. All else becomes zero, which reads as no failure: reporting one would swallow the interrupt.
define internal void @erase(ptr %buffer) {
start:
  %type.at = getelementptr i8, ptr %buffer, i64 16
  %type = load i32, ptr %type.at
  %listed = icmp ult i32 %type, 32
  %place = select i1 %listed, i32 %type, i32 0
  %bytes.at = getelementptr i8, ptr @type_bytes, i32 %place
  %bytes = load i8, ptr %bytes.at
  %one = zext i8 %bytes to i64
  %rank.at = getelementptr i8, ptr %buffer, i64 32
  %rank = load i64, ptr %rank.at
  %lengths = call ptr @field(ptr %buffer, i64 40)
  br label %test
test:
  %axis = phi i64 [0, %start], [%next, %multiply]
  %size = phi i64 [%one, %start], [%product, %multiply]
  %more = icmp slt i64 %axis, %rank
  br i1 %more, label %multiply, label %fill
multiply:
  %length.at = getelementptr i64, ptr %lengths, i64 %axis
  %length = load i64, ptr %length.at
  %product = mul i64 %size, %length
  %next = add i64 %axis, 1
  br label %test
fill:
  %data = call ptr @field(ptr %buffer, i64 24)
  %inexact = icmp uge i32 %type, 11
  %byte = sext i1 %inexact to i8
  call void @llvm.memset.p0.i64(ptr %data, i8 %byte, i64 %size, i1 false)
  ret void
}

; What a launch gives once it is stopped. On the main thread that is NaN and no error: Python raises `KeyboardInterrupt`
; as soon as the run returns, and an error would pass a handler of that by. But only an error ends a loop of XLA's.
define internal ptr @stopped(ptr %frame) {
start:
  %thread = call i64 @pthread_self()
  %main.at = getelementptr %Interrupts, ptr @interrupts, i64 0, i32 5
  %main = load i64, ptr %main.at
  %is.main = icmp eq i64 %thread, %main
  %overdue.at = getelementptr %Interrupts, ptr @interrupts, i64 0, i32 6
  %overdue = load atomic i32, ptr %overdue.at monotonic, align 4
  %current.at = getelementptr %Interrupts, ptr @interrupts, i64 0, i32 2
  %current = load atomic i32, ptr %current.at monotonic, align 4
  %in.time = icmp ne i32 %overdue, %current
  %returns = and i1 %is.main, %in.time
  %count.at = getelementptr i8, ptr %frame, i64 96
  %count = load i64, ptr %count.at
  %results = call ptr @field(ptr %frame, i64 112)
  br i1 %returns, label %fill, label %fail
fill:
  %i = phi i64 [0, %start], [%next, %fill]
  %result.at = getelementptr ptr, ptr %results, i64 %i
  %result = load ptr, ptr %result.at
  call void @erase(ptr %result)
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %fill, label %done
done:
  call void @PyErr_SetInterrupt()
  ret ptr null
fail:
  %failure = call ptr @failure(ptr %frame, ptr @interrupted)
  ret ptr %failure
}

; Launch an instance with its flag. If that is set at the end, its results are void.
define internal ptr @stoppable(ptr %frame, ptr %instance) {
  %own = alloca %Instance
  call void @watch()
  %stop = call ptr @flag(ptr %frame)
  %given = load %Instance, ptr %instance
  %flagged = insertvalue %Instance %given, ptr %stop, 3
  store %Instance %flagged, ptr %own
  %error = call ptr @launch(ptr %frame, ptr %own)
  %flag = load atomic i8, ptr %stop monotonic, align 1
  %set = icmp ne i8 %flag, 0
  %silent = icmp eq ptr %error, null
  %cut = and i1 %set, %silent
  %raised = icmp eq ptr %error, @interrupted
  %void = or i1 %cut, %raised
  br i1 %void, label %fail, label %done
fail:
  %failure = call ptr @stopped(ptr %frame)
  ret ptr %failure
done:
  ret ptr %error
}

define ptr @execute(ptr %frame) {
  %slot = alloca ptr
  %answered = call i1 @answered(ptr %frame)
  br i1 %answered, label %done, label %find
find:
  store ptr null, ptr %slot
  %missing = call ptr @state(ptr %frame, i64 112, ptr %slot)
  %failed = icmp ne ptr %missing, null
  br i1 %failed, label %fail, label %found
found:
  %instance = load ptr, ptr %slot
  %error = call ptr @stoppable(ptr %frame, ptr %instance)
  ret ptr %error
fail:
  ret ptr %missing
done:
  ret ptr null
}
