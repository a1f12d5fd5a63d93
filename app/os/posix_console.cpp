#include "app/console.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <system_error>

namespace dscheckpoint::aio::console {
namespace {

std::atomic<int> received_signal{0};

void note_signal(int number) { received_signal = number; }

int descriptor(Output output) { return output == Output::results ? STDOUT_FILENO : STDERR_FILENO; }

void handle(int number, void (*handler)(int)) {
  struct sigaction action {};
  action.sa_handler = handler;
  if (::sigaction(number, &action, nullptr) != 0) {
    throw std::system_error(errno, std::generic_category(), "sigaction");
  }
}

} // namespace

std::vector<std::string> expand_wildcards(const std::string& argument) { return {argument}; }

void prepare_process() {
  // A read-only placeholder keeps the number taken, and writes to it still fail.
  for (int number = 0; number <= STDERR_FILENO; ++number) {
    if (::fcntl(number, F_GETFD) < 0 && ::open("/", O_RDONLY) != number) {
      throw std::system_error(errno, std::generic_category(), "open");
    }
  }
  handle(SIGINT, note_signal);
  handle(SIGTERM, note_signal);
  struct sigaction hangup {};
  const bool under_nohup =
      ::sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler == SIG_IGN;
  if (!under_nohup) handle(SIGHUP, note_signal);
  handle(SIGPIPE, SIG_IGN);
  handle(SIGXFSZ, SIG_IGN);
}

int stop_signal() { return received_signal; }

int write(Output output, std::string_view value) {
  while (!value.empty()) {
    const ssize_t done = ::write(descriptor(output), value.data(), value.size());
    if (done > 0) {
      value.remove_prefix(static_cast<std::size_t>(done));
    } else if (done == 0) {
      return EIO;
    } else if (errno == EAGAIN) {
      pollfd writable{descriptor(output), POLLOUT, 0};
      if (::poll(&writable, 1, -1) < 0) return errno;
    } else if (errno != EINTR || stop_signal() != 0) {
      return errno;
    }
  }
  return 0;
}

bool is_broken_pipe(int code) { return code == EPIPE; }

unsigned terminal_columns(Output output) {
  if (::isatty(descriptor(output)) == 0) return 0;
  winsize size{};
  const bool known = ::ioctl(descriptor(output), TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  return known ? size.ws_col : 80;
}

bool enable_colour(Output output) {
  const char* kind = std::getenv("TERM");
  return ::isatty(descriptor(output)) != 0 && kind != nullptr && std::string_view(kind) != "dumb";
}

} // namespace dscheckpoint::aio::console
