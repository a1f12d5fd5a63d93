#include "aio/location.hpp"

#include "aio/forwarding_os.hpp"
#include "aio/paths.hpp"
#include "aio/system.hpp"
#include "base/failure.hpp"

#include <algorithm>
#include <cctype>
#include <utility>

namespace dscheckpoint::aio {
namespace {

class AnchoredOs final : public ForwardingOs {
public:
  AnchoredOs(std::shared_ptr<Os> inner, Path folder)
      : ForwardingOs(std::move(inner)), folder_(std::move(folder)) {}

private:
  [[nodiscard]] Path forwarded(const Path& path) const override {
    return path.has_root_path() ? path : folder_ / path;
  }

  Path folder_;
};

// Unlike to_utf8(), it also takes a Windows path that is not valid Unicode.
std::string ascii_of(const Path& path) {
  std::string out;
  for (const auto unit : path.native())
    out += unit > 0 && unit <= '~' ? static_cast<char>(unit) : '?';
  return out;
}

// The scheme of a URL, or empty. Python's pathlib turns "s3://bucket" into "s3:/bucket", and
// joining paths can leave a URL in the middle of one.
std::string url_scheme(const Path& typed) {
  const std::string spelling = ascii_of(typed);
  std::size_t end = spelling.find("://");
  if (end == std::string::npos && !typed.has_root_path()) {
    const std::string first = ascii_of(*typed.begin());
    if (first.ends_with(':') && first.size() < spelling.size()) end = first.size() - 1;
  }
  if (end == std::string::npos || (end == 1 && typed.has_root_name())) return {};
  const std::size_t start = spelling.find_last_of("/\\", end) + 1;
  const std::string scheme = spelling.substr(start, end - start);
  const auto is_letter = [](unsigned char each) { return std::isalpha(each) != 0; };
  return std::ranges::any_of(scheme, is_letter) ? scheme : "";
}

void refuse_url(const Path& typed) {
  const std::string scheme = typed.empty() ? "" : url_scheme(typed);
  if (scheme.empty()) return;
  const bool needs_obstore = scheme == "gs" || scheme == "az";
  // The rest of a URL may hold a password, so it is not shown.
  throw Error(
      Fault{.cause = text("the path is a URL, and the scheme {} is not served{}", quote(scheme),
                          scheme == "s3" || needs_obstore
                              ? " here, or not in this spelling (pathlib drops a slash)"
                              : ""),
            .advice = text("{}. For a local folder of that name, write ./{}:/ or its whole path",
                           needs_obstore ? "Use the Python package, with obstore installed"
                                         : "Give a path on a mounted file system",
                           scheme)});
}

bool is_reachable(Os& os, const Path& path) {
  FileStatus unused;
  return os.status(path, false, unused).ok();
}

Path expand_home(const Path& typed) {
  const std::string spelling = to_utf8(typed);
  if (!spelling.starts_with('~') || is_reachable(*native_os(), *typed.begin())) return typed;
  const std::string user = to_utf8(*typed.begin()).substr(1);
  Path path = home_folder(user);
  if (path.empty() && user.empty())
    refuse("{} starts with ~, but there is no home folder", spelling);
  if (path.empty()) return typed; // as in a shell, "~draft" is a plain name if it is no user's
  for (auto part = std::next(typed.begin()); part != typed.end(); ++part) path /= *part;
  return tidy_path(path);
}

} // namespace

Path interpret(const Path& typed) {
  refuse_url(typed);
  return expand_home(tidy_path(typed));
}

Path locate(const Path& typed) { return absolute_path(interpret(typed)); }

Path locate(Context& context, const Path& typed) {
  Path path = interpret(typed);
  if (path.has_root_path() || std::exchange(context.anchored_, true)) return path;
  // A process may be in a folder whose parents it cannot search. Only a relative path works there.
  Path here = absolute_path(".");
  if (is_reachable(context.os(), here)) {
    context.options_.os = std::make_shared<AnchoredOs>(context.options_.os, std::move(here));
  }
  return path;
}

} // namespace dscheckpoint::aio
