// The gateway is a process that takes S3's requests on a Unix socket, and passes them to another
// service. The Python package has one for gs:// and az://.
#pragma once

#include <string>

namespace dscheckpoint::store::s3 {

// The socket of this process's gateway. It starts one if there is none for the present settings, or
// if that one's socket is `unreachable`.
std::string gateway_socket(const std::string& unreachable = {});

} // namespace dscheckpoint::store::s3
