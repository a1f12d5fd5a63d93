// Starting a thread, with our own error where the system has none to give.
#pragma once

#include "dscheckpoint/error.hpp"

#include <system_error>
#include <thread>

namespace dscheckpoint::aio {

template <class Work> std::thread start_thread(Work&& work) {
  try {
    return std::thread(std::forward<Work>(work));
  } catch (const std::system_error& error) {
    throw Error(Fault{.kind = ErrorKind::io,
                      .cause = error.code().message(),
                      .operation = "start a thread",
                      .advice = "Raise the limit on processes (ulimit -u, or the container's) or "
                                "on memory, or use fewer threads"});
  }
}

} // namespace dscheckpoint::aio
