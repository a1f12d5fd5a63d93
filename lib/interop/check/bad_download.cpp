#include "interop/check/bad_download.hpp"

#include "base/failure.hpp"

#include <algorithm>

namespace dscheckpoint::interop {

std::string_view bad_download_cause(std::string_view start) {
  if (start.starts_with("version https://git-lfs")) {
    return "it is a Git LFS pointer, not the file itself; run `git lfs pull`";
  }
  std::string_view body = without_byte_order_mark(start);
  body.remove_prefix(std::min(body.find_first_not_of(" \t\r\n"), body.size()));
  if (body.starts_with('<') && start.find('\0') == std::string_view::npos) {
    return "it is an HTML or XML page, probably the error page of a failed download";
  }
  return {};
}

void reject_bad_download(std::string_view start) {
  const std::string_view cause = bad_download_cause(start);
  if (!cause.empty()) malformed("{}", cause);
}

} // namespace dscheckpoint::interop
