// The io_uring backend.
#pragma once

#include "aio/os.hpp"

namespace dscheckpoint::aio {

Status make_uring_queue(unsigned depth, std::unique_ptr<Queue>& out);

} // namespace dscheckpoint::aio
