// Shorthands for throwing and annotating errors.
#pragma once

#include "base/text.hpp"
#include "dscheckpoint/error.hpp"

#include <utility>

namespace dscheckpoint {

[[noreturn]] void fail(ErrorKind kind, std::string cause);

// The caller asked for something wrong, unsupported or over a limit.
template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<const Arguments&...> pattern,
                         const Arguments&... arguments) {
  fail(ErrorKind::usage, text(pattern, arguments...));
}

// A file is not what its format requires.
template <class... Arguments>
[[noreturn]] void malformed(fmt::format_string<const Arguments&...> pattern,
                            const Arguments&... arguments) {
  fail(ErrorKind::damaged, text(pattern, arguments...));
}

void check_limit(std::string_view what, std::uint64_t value, std::uint64_t limit);

// Runs `work`. Each fault that it throws first passes through `amend`, which adds what only the
// caller knows.
template <class Work, class Amend> decltype(auto) amending(Work&& work, Amend&& amend) {
  try {
    return std::forward<Work>(work)();
  } catch (const Error& error) {
    std::vector<Fault> faults = error.faults();
    for (Fault& fault : faults) amend(fault);
    throw Error(std::move(faults));
  }
}

// Runs `work`, and starts the cause of its errors with the name of the tensor concerned.
template <class Work> decltype(auto) about_tensor(std::string_view name, Work&& work) {
  return amending(std::forward<Work>(work), [&](Fault& fault) {
    fault.cause = text("tensor {}: {}", quote(name), fault.cause);
  });
}

// Runs `work`, which parses the file `path`, and names that file in its errors.
template <class Work>
decltype(auto) parsing(const std::filesystem::path& path, std::string_view advice, Work&& work) {
  return amending(std::forward<Work>(work), [&](Fault& fault) {
    if (!fault.path.empty()) return;
    fault.operation = "parse";
    fault.path = to_utf8(path);
    if (fault.advice.empty() && fault.kind == ErrorKind::damaged) fault.advice = advice;
  });
}

} // namespace dscheckpoint
