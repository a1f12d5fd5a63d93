#include "store/s3/gateway.hpp"

#include "aio/per_process.hpp"
#include "base/failure.hpp"
#include "store/registry.hpp"
#include "store/s3/command.hpp"

#include <unistd.h>

#include <map>
#include <mutex>
#include <set>

extern "C" char** environ; // no header of macOS declares it

namespace dscheckpoint::store::s3 {
namespace {

using Variables = std::set<std::string>;

struct Gateways {
  std::mutex mutex;
  std::map<Variables, std::string> sockets;
};

Variables service_variables() {
  Variables found;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view line = *entry;
    if (line.starts_with("GOOGLE_") || line.starts_with("AZURE_")) found.emplace(line);
  }
  return found;
}

} // namespace

std::string gateway_socket(const std::string& unreachable) {
  auto& gateways = aio::per_process<Gateways>();
  const std::lock_guard lock(gateways.mutex);
  std::string& socket = gateways.sockets[service_variables()];
  if (socket.empty() || socket == unreachable) {
    socket = output_of(text("{} {}", gateway_command(), ::getpid())).value_or("");
  }
  if (!socket.empty()) return socket;
  throw Error(Fault{.kind = ErrorKind::io,
                    .cause = "the process that runs obstore did not start",
                    .advice = "See its message on the standard error stream"});
}

} // namespace dscheckpoint::store::s3
