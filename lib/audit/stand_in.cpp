#include "audit/stand_in.hpp"

#include "aio/paths.hpp"
#include "base/text.hpp"
#include "interop/check/file_scan.hpp"

namespace dscheckpoint::auditing {

bool is_stand_in(aio::Context& context, const aio::Path& path) {
  constexpr std::string_view line =
      "This file's contents are in the dscheckpoint checkpoint around it.\n";
  const aio::FileStatus status = aio::path_status(context, path);
  if (status.type != aio::FileType::regular || status.size_bytes > line.size()) return false;
  // DeepSpeed only looks for the names, so its adapter also accepts a line that a kill has cut.
  if (status.size_bytes < line.size() && !to_utf8(path.filename()).ends_with("_states.pt")) {
    return false;
  }
  return line.starts_with(interop::open_region(context, path).read_text(0, line.size()));
}

} // namespace dscheckpoint::auditing
