#include "python/native/gil.hpp"

#include "base/failure.hpp"

namespace dscheckpoint::python {
namespace {

// Inlined into a destructor, which cannot be unwound, the clean-up would never run.
NB_NOINLINE void restore_thread(PyThreadState* state) {
  unless_finalised([&] {
    PyEval_RestoreThread(state);
    return true;
  });
}

} // namespace

ReleasedGil::~ReleasedGil() { restore_thread(state_); }

HeldGil::HeldGil() {
  if (Py_IsInitialized() == 0 && PyGILState_GetThisThreadState() == nullptr) {
    fail(ErrorKind::interrupted, "the interpreter is exiting");
  }
  state_ = unless_finalised(PyGILState_Ensure);
}

} // namespace dscheckpoint::python
