"""Make each host function offer its call to our launcher, before TVM's runtime gets it.

TVM's own way to call a global function searches the imported modules first, and there the wheel's
stand-in for a missing runtime raises an error. So this calls the C interface itself.
"""

from __future__ import annotations

import base64

import tvm
from tvm import tirx

from memhammer._tvm_runtime import entry_name
from memhammer.arch import Arch
from memhammer.ir.write import sequence
from memhammer.tvm_pipeline.launcher import digest_of

_DECLINED = 1  # 0 and -1 are the statuses of a call
# The entry takes (digest, the description's address, the function's name), and gives a function or
# None. A TVMFFIAny is a type and a value: 4 is an opaque pointer, 8 a C string and 0 None.
_HELPER = """
@name.{digest} = private constant [{name_size} x i8] c"{name}"
@key.{digest} = private constant {{ptr, i64}} {{ptr @name.{digest}, i64 {name_size}}}
@digest.{digest} = private constant [{digest_size} x i8] c"{digest}\\00"
@description.{digest} = private constant [{size} x i8] c"{description}\\00"

declare i32 @TVMFFIFunctionGetGlobal(ptr, ptr)
declare i32 @TVMFFIFunctionCall(ptr, ptr, i32, ptr)
declare i32 @TVMFFIObjectDecRef(ptr)

define hidden i32 @memhammer_offer_{digest}(ptr %function, ptr %args, i32 %count, ptr %result) {{
  %slot = alloca ptr
  %question = alloca [3 x {{i64, ptr}}]
  %answer = alloca {{i64, ptr}}
  store ptr null, ptr %slot
  call i32 @TVMFFIFunctionGetGlobal(ptr @key.{digest}, ptr %slot)
  %entry = load ptr, ptr %slot
  %absent = icmp eq ptr %entry, null
  br i1 %absent, label %declined, label %ask
ask:
  %given = insertvalue [3 x {{i64, ptr}}] [
      {{i64, ptr}} {{i64 8, ptr @digest.{digest}}},
      {{i64, ptr}} {{i64 4, ptr @description.{digest}}},
      {{i64, ptr}} {{i64 8, ptr null}}], ptr %function, 2, 1
  store [3 x {{i64, ptr}}] %given, ptr %question
  store {{i64, ptr}} zeroinitializer, ptr %answer
  %asked = call i32 @TVMFFIFunctionCall(ptr %entry, ptr %question, i32 3, ptr %answer)
  call i32 @TVMFFIObjectDecRef(ptr %entry)
  %failed = icmp ne i32 %asked, 0
  br i1 %failed, label %error, label %answered
answered:
  %type = load i32, ptr %answer
  %none = icmp eq i32 %type, 0
  br i1 %none, label %declined, label %run
run:
  %value = getelementptr i8, ptr %answer, i32 8
  %launcher = load ptr, ptr %value
  %status = call i32 @TVMFFIFunctionCall(ptr %launcher, ptr %args, i32 %count, ptr %result)
  call i32 @TVMFFIObjectDecRef(ptr %launcher)
  ret i32 %status
error:
  ret i32 -1
declined:
  ret i32 {declined}
}}
"""


def offer_calls(hosts: tvm.IRModule, description: bytes, chip: Arch) -> tvm.IRModule:
    """`hosts` have TVM's calling convention. An export of them holds the description."""
    digest, text = digest_of(description), base64.b64encode(description)
    name = entry_name(chip.platform)
    sizes = {"name_size": len(name), "digest_size": len(digest) + 1, "size": len(text) + 1}
    helper = _HELPER.format(
        name=name, digest=digest, description=text.decode(), declined=_DECLINED, **sizes
    )
    by_llvm = (
        item for item in hosts.functions.items() if item[1].attrs["target"].kind.name == "llvm"
    )
    for number, (known_as, host) in enumerate(list(by_llvm)):
        status = tvm.ir.Var("status", "int32")
        given = tvm.ir.StringImm(known_as.name_hint), *host.params[1:]
        offer = tirx.call_extern("int32", f"memhammer_offer_{digest}", *given)
        done = tirx.IfThenElse(status == 0, tirx.Return(tirx.const(0, "int32")), None)
        failed = tirx.IfThenElse(status < 0, tirx.Evaluate(tirx.op.tvm_throw_last_error()), None)
        start = tirx.SeqStmt([tirx.Bind(status, offer), done, failed])
        if number == 0:
            start = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(helper), start)
        hosts[known_as] = host.with_body(sequence([start, host.body]))
    return hosts
