#include "interop/placeholder.hpp"

#include "base/text.hpp"
#include "interop/check/file_scan.hpp"
#include "interop/sources.hpp"

namespace dscheckpoint::interop {

bool is_placeholder(aio::Context& context, const aio::Path& path) {
  const aio::FileStatus status = source_status(context, path);
  if (status.type != aio::FileType::regular || status.size_bytes > placeholder_text.size())
    return false;
  // DeepSpeed only looks for the names, so its adapter also accepts a line that a kill has cut.
  if (status.size_bytes < placeholder_text.size() &&
      !to_utf8(path.filename()).ends_with("_states.pt")) {
    return false;
  }
  return placeholder_text.starts_with(
      open_region(context, path).read_text(0, placeholder_text.size()));
}

} // namespace dscheckpoint::interop
