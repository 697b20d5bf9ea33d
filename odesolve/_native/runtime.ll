; The FFI handler behind every kernel. The offsets are those of `xla/ffi/api/c_api.h`, version 0.3.

%Instance = type { ptr, ptr, i64, i64 }  ; kernel, Python function, workers, whether XLA has released it
%Job = type { i64, i64, i64, i64, ptr, ptr }  ; members claimed, gate, workers begun, references, frame, instance
%Pieces = type { <3 x ptr>, <3 x i64>, i64, ptr }  ; arrays, their steps, count, routine

@type_id = global i64 0
@load = global ptr null
@describe = global ptr null
@three_numbers = private constant [4 x i8] c"KKK\00"
@one_object = private constant [4 x i8] c"(O)\00"
@interrupted = private constant [19 x i8] c"\0AKeyboardInterrupt\00"

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @usleep(i32)
declare ptr @PyBytes_AsString(ptr)
declare void @PyErr_Clear()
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

; Python's present exception, as an error of XLA's. Only a second Ctrl-C can keep it from being described.
define internal ptr @exception(ptr %frame) {
start:
  %arguments = alloca [4 x i64]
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
  store <4 x i64> <i64 32, i64 0, i64 0, i64 13>, ptr %arguments, align 8
  %message.at = getelementptr i8, ptr %arguments, i64 16
  store ptr %message, ptr %message.at
  %api = call ptr @field(ptr %frame, i64 16)
  %function = call ptr @field(ptr %api, i64 48)
  %error = call ptr %function(ptr %arguments)
  call void @PyErr_Clear()
  call void @Py_DecRef(ptr %bytes)
  call void @Py_DecRef(ptr %type)
  call void @Py_DecRef(ptr %value)
  call void @Py_DecRef(ptr %trace)
  ret ptr %error
}

; A callback of ctypes would swallow a Ctrl-C that struck before its first line.
define internal ptr @python(ptr %function, ptr %frame, i64 %number, ptr %pointers) {
start:
  %lock = call i32 @PyGILState_Ensure()
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %function, ptr @three_numbers, ptr %frame, i64 %number, ptr %pointers)
  %raised = icmp eq ptr %result, null
  br i1 %raised, label %fail, label %done
fail:
  %exception = call ptr @exception(ptr %frame)
  br label %done
done:
  %error = phi ptr [null, %start], [%exception, %fail]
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
  %error = call ptr %kernel(ptr %frame, ptr @python, ptr %calls, ptr %counter, i64 %worker, ptr @divide)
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
define internal ptr @pieces(ptr %frame, ptr %python, ptr %work, ptr %counter, i64 %worker, ptr %divide) {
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
  %d = insertvalue %Instance { ptr @pieces, ptr null, i64 0, i64 0 }, ptr %work, 1
  %made = insertvalue %Instance %d, i64 %count, 2
  store %Instance %made, ptr %instance
  call ptr @launch(ptr %frame, ptr %instance)
  ret void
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
  %error = call ptr @launch(ptr %frame, ptr %instance)
  ret ptr %error
fail:
  ret ptr %missing
done:
  ret ptr null
}
