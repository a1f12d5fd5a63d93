#include "aio/command.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

extern "C" char** environ; // NOLINT(readability-redundant-declaration): macOS does not declare it

namespace dscheckpoint::aio {
namespace {

bool has_terminal() {
  const int terminal = ::open("/dev/tty", O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  return terminal >= 0 && ::close(terminal) == 0;
}

// A shell that prints into a pipe. The destructor kills it if it is still running.
class Shell {
public:
  explicit Shell(std::string command) {
    if (::pipe(pipe_.data()) < 0) return;
    // macOS lacks pipe2(). Nothing waits for the pipe's end, so a child that inherits it is
    // harmless.
    for (const int end : pipe_) static_cast<void>(::fcntl(end, F_SETFD, FD_CLOEXEC));
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    if (::posix_spawn_file_actions_init(&actions) != 0) return;
    if (::posix_spawnattr_init(&attributes) == 0) {
      std::string name = "sh";
      std::string option = "-c";
      const std::array<char*, 4> arguments{name.data(), option.data(), command.data(), nullptr};
      if (::posix_spawn_file_actions_adddup2(&actions, pipe_[1], STDOUT_FILENO) != 0 ||
          (has_own_group_ && ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP) != 0) ||
          ::posix_spawn(&id_, "/bin/sh", &actions, &attributes, arguments.data(), environ) != 0) {
        id_ = 0;
      }
      ::posix_spawnattr_destroy(&attributes);
    }
    ::posix_spawn_file_actions_destroy(&actions);
  }
  Shell(const Shell&) = delete;
  Shell& operator=(const Shell&) = delete;

  ~Shell() {
    if (id_ > 0 && ::kill(has_own_group_ ? -id_ : id_, SIGKILL) == 0) {
      while (::waitpid(id_, nullptr, 0) < 0 && errno == EINTR) {}
    }
    for (const int end : pipe_) {
      if (end >= 0) ::close(end);
    }
  }

  std::optional<std::string> collect(const std::function<bool()>& may_go_on) {
    if (id_ == 0) return std::nullopt;
    std::string output;
    int status = 0; // a program that ignores SIGCHLD gets none, and the output alone then decides
    while (::waitpid(id_, &status, WNOHANG) == 0) {
      if (!may_go_on()) return std::nullopt;
      read_some(output, 10);
    }
    id_ = 0;
    while (read_some(output, 0)) {}
    return status == 0 ? std::optional(output) : std::nullopt;
  }

private:
  // Returns whether `output` has grown. What exceeds its limit is dropped.
  bool read_some(std::string& output, int longest_wait_ms) const {
    std::array<char, 4096> chunk{};
    pollfd waiting{pipe_[0], POLLIN, 0};
    if (::poll(&waiting, 1, longest_wait_ms) <= 0) return false;
    const ssize_t count = ::read(pipe_[0], chunk.data(), chunk.size());
    if (count <= 0 || output.size() >= most_output_bytes) return false;
    output.append(chunk.data(), static_cast<std::size_t>(count));
    return true;
  }

  // A process group lets the shell's children be killed too, but could not prompt on a terminal.
  bool has_own_group_ = !has_terminal();
  std::array<int, 2> pipe_{-1, -1};
  pid_t id_ = 0; // while it runs
};

} // namespace

std::optional<std::string> output_of(const std::string& command,
                                     const std::function<bool()>& may_go_on) {
  return Shell(command).collect(may_go_on);
}

} // namespace dscheckpoint::aio
