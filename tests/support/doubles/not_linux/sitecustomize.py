"""Shows edgeproof's own modules, in the command and its workers, the standard library of the system in PRETEND.

Other modules keep the real one. PRETEND_LOG gets each process's role, and the faults that raise nothing here.
"""

import builtins
import errno
import os
import re
import subprocess
import sys
import types

PLATFORM = os.environ["PRETEND"]
WINDOWS = PLATFORM == "win32"
LINUX_ONLY = r"sched_\w+|pidfd_\w+|memfd_create|pipe2|prlimit|epoll|O_(PATH|TMPFILE|DIRECT)|posix_f\w+|SIGRT\w+"
POSIX_ONLY = (
    r"fork\w*|killpg|[gs]etpg\w+|[gs]etsid|gete?[ug]id|getloadavg|uname|sysconf|statvfs|nice|mkfifo|f?chown|fchmod"
    r"|pread|pwrite|wait[34]?|WNOHANG|WIF\w+|O_(NOFOLLOW|NONBLOCK|DIRECTORY|CLOEXEC)|AF_UNIX|SCM_RIGHTS|poll|select"
    r"|SIG(KILL|STOP|CONT|HUP|PIPE|ALRM|CHLD|QUIT|USR\d)|alarm|setitimer|pthread_\w+"
)
GONE = re.compile(f"{LINUX_ONLY}|{POSIX_ONLY}" if WINDOWS else LINUX_ONLY)
NO_MODULES = ("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty") if WINDOWS else ()


def note(text):
    with open(os.environ["PRETEND_LOG"], "a", encoding="utf-8") as log:
        print(text, file=log)


def is_ours(names):
    return (names or {}).get("__name__", "").startswith("edgeproof")


class Popen(subprocess.Popen):
    def __init__(self, *arguments, creationflags=0, **keywords):
        if keywords.get("preexec_fn") or keywords.get("pass_fds"):
            note("fault: Windows has no preexec_fn and no pass_fds")
        super().__init__(*arguments, **keywords)


def library(name, *arguments, **keywords):
    import ctypes

    if name is None or re.fullmatch(r"[^/]+\.so[.\d]*", str(name)):
        raise OSError(f"{PLATFORM} has no library {name}")
    return ctypes.CDLL(name, *arguments, **keywords)


CHANGED = {
    "sys": {"platform": PLATFORM},
    "os": {},
    "signal": {},
    "socket": {},
    "select": {},
    "ctypes": {"CDLL": library},
}
if WINDOWS:
    CHANGED |= {"os": {"name": "nt"}, "subprocess": {"Popen": Popen, "CREATE_NEW_PROCESS_GROUP": 0x200}}


class Foreign(types.ModuleType):
    def __getattr__(self, name):
        if GONE.fullmatch(name):
            raise AttributeError(f"{self.__name__} has no {name} on {PLATFORM}")
        changed = CHANGED[self.__name__]
        return changed[name] if name in changed else getattr(sys.modules[self.__name__], name)


def foreign_import(name, globals=None, locals=None, fromlist=(), level=0, real=builtins.__import__):
    if level or not is_ours(globals):
        return real(name, globals, locals, fromlist, level)
    if name in NO_MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}")
    module = real(name, globals, locals, fromlist, level)
    return Foreign(name) if name in CHANGED else module


def without_linux_files(event, arguments):
    listed = event in ("open", "os.listdir", "os.scandir")
    if listed and re.match("/(proc|sys)/", str(arguments[0])):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", arguments[0])


sys.modules.update(openvino=None, onnxruntime_ep_webgpu=None)  # The core alone, which is quicker.
builtins.__import__ = foreign_import
sys.addaudithook(without_linux_files)
note(f"role: {sys.orig_argv[-1]}")
