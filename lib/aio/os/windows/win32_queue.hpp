// The `iocp` backend: overlapped transfers that end on a completion port.
#pragma once

#include "aio/os.hpp"

namespace dscheckpoint::aio::win32 {

// A file can join only one port, and workers share files. So all queues of an Os share one.
class Port;
Status make_port(std::shared_ptr<Port>& out);
std::unique_ptr<Queue> make_port_queue(std::shared_ptr<Port> port, unsigned depth);

} // namespace dscheckpoint::aio::win32
