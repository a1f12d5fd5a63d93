#include "python/native/gil.hpp"

#include "base/failure.hpp"

#include <thread>

namespace dscheckpoint::python {
namespace {

// Inlined into a destructor, which cannot be unwound, the clean-up would never run.
NB_NOINLINE void restore_thread(PyThreadState* state) {
  unless_finalised([&] {
    PyEval_RestoreThread(state);
    return true;
  });
}

// Both change only under the GIL.
int released = 0;
std::thread::id exiting_thread;

// Called with the GIL, by a thread of Python's that comes back from the library.
void come_back() {
  if (exiting_thread != std::thread::id() && exiting_thread != std::this_thread::get_id()) {
    PyEval_SaveThread();
    sleep_until_exit();
  }
  --released;
}

} // namespace

void sleep_until_exit() {
  while (true) std::this_thread::sleep_for(std::chrono::hours(1));
}

void hold_other_threads() { exiting_thread = std::this_thread::get_id(); }

int released_count() { return released; }

ReleasedGil::ReleasedGil() {
  ++released;
  state_ = PyEval_SaveThread();
}

ReleasedGil::~ReleasedGil() {
  restore_thread(state_);
  come_back();
}

HeldGil::HeldGil() : is_pythons_(PyGILState_GetThisThreadState() != nullptr) {
  if (!is_pythons_ && Py_IsInitialized() == 0)
    fail(ErrorKind::interrupted, "the interpreter is exiting");
  state_ = unless_finalised(PyGILState_Ensure);
  if (is_pythons_) come_back();
}

HeldGil::~HeldGil() {
  if (is_pythons_) ++released;
  PyGILState_Release(state_);
}

} // namespace dscheckpoint::python
