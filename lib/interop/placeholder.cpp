#include "interop/placeholder.hpp"

#include "base/text.hpp"
#include "format/placeholder.hpp"
#include "interop/check/file_scan.hpp"
#include "interop/sources.hpp"

namespace dscheckpoint::interop {

bool is_placeholder(aio::Context& context, const aio::Path& path) {
  const aio::FileStatus status = source_status(context, path);
  if (status.type != aio::FileType::regular || status.size_bytes > format::placeholder_text.size())
    return false;
  // DeepSpeed only looks for the names, so its adapter also accepts a line that a kill has cut.
  if (!format::has_placeholder_size(status.size_bytes) &&
      !to_utf8(path.filename()).ends_with("_states.pt")) {
    return false;
  }
  return format::placeholder_text.starts_with(
      open_region(context, path).read_text(0, format::placeholder_text.size()));
}

} // namespace dscheckpoint::interop
