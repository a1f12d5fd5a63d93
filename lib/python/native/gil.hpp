// Giving up and taking the GIL on threads that may outlive the interpreter.
//
// Once Python is finalising, it ends any other thread that asks for the GIL by unwinding its stack.
// That aborts the process at the first C++ destructor or catch. Such a thread sleeps here instead,
// until the process exits, as it does by itself from Python 3.14 on.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>

namespace dscheckpoint::python {

[[noreturn]] void sleep_until_exit();

// Runs `work`, which asks for the GIL or runs Python code.
template <class Work> decltype(auto) unless_finalised(Work&& work) {
  struct Sleeper {
    int exception_count = std::uncaught_exceptions();
    bool returned = false;

    ~Sleeper() {
      if (!returned && std::uncaught_exceptions() == exception_count) sleep_until_exit();
    }
  } sleeper;
  auto result = work();
  sleeper.returned = true;
  return result;
}

class ReleasedGil {
public:
  ReleasedGil();
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil();

private:
  PyThreadState* state_;
};

class HeldGil {
public:
  HeldGil(); // throws if this is no thread of Python's, and Python is finalising
  HeldGil(const HeldGil&) = delete;
  HeldGil& operator=(const HeldGil&) = delete;
  ~HeldGil();

private:
  bool is_pythons_; // thread, and not a worker of ours
  PyGILState_STATE state_;
};

// From now on, any other of Python's threads that comes back from the library sleeps instead.
void hold_other_threads();
int released_count(); // how many of Python's threads are in the library, without the GIL

using Released = nanobind::call_guard<ReleasedGil>;

template <class Work> auto without_gil(Work&& work) {
  const ReleasedGil released;
  return work();
}

// Calls a Python function from below our own frames. The GIL is held.
template <class... Arguments>
nanobind::object call_python(nanobind::handle function, Arguments&&... arguments) {
  return unless_finalised([&] { return function(std::forward<Arguments>(arguments)...); });
}

} // namespace dscheckpoint::python
