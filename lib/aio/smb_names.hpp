// Safe renames on top of Linux's SMB client, whose own have two faults.
//
// The client checks RENAME_NOREPLACE by itself and lets the server replace, so two machines can
// both succeed. The flag is therefore refused here, and rename_path() uses a hard link.
//
// If a program has the old file open, the server refuses to replace it. The client then deletes
// the old file, and the rename still fails. So the old file is first renamed to NAME plus
// `aside_suffix`, which an open file allows, and is removed once the new one has its name. While
// NAME is missing, as after a kill between those renames, the old file answers to NAME. Any
// listing finishes the removal of such a file, if that was interrupted.
#pragma once

#include "aio/os.hpp"

#include <functional>

namespace dscheckpoint::aio {

inline constexpr std::string_view aside_suffix = ".dscheckpoint-replaced";

// Returns an Os that does the above for the paths that `is_on_smb` accepts.
std::shared_ptr<Os> with_smb_names(std::shared_ptr<Os> inner,
                                   std::function<bool(const Path&)> is_on_smb);

} // namespace dscheckpoint::aio
