#include "aio/command.hpp"

#include <fcntl.h>

#include <cerrno>
#include <cstdio>

namespace dscheckpoint::aio {

std::optional<std::string> output_of(const std::string& command) {
  std::FILE* pipe = ::popen(command.c_str(), "r"); // NOLINT(cert-env33-c): the user's own setting
  if (pipe == nullptr) return std::nullopt;
  // macOS lacks the mode "re". If this fails, other children only inherit the pipe's reading end.
  static_cast<void>(::fcntl(::fileno(pipe), F_SETFD, FD_CLOEXEC));
  std::string out(std::size_t{64} << 10, '\0');
  std::size_t size = 0;
  do {
    std::clearerr(pipe);
    size += std::fread(out.data() + size, 1, out.size() - size, pipe);
  } while (std::ferror(pipe) != 0 && errno == EINTR);
  // A program that ignores SIGCHLD gets no status, and the output alone then decides.
  if (::pclose(pipe) > 0) return std::nullopt;
  return out.substr(0, size);
}

} // namespace dscheckpoint::aio
