// Whether the folder of a training framework has all the files that a resume needs. Those files are
// checked by themselves.
#pragma once

#include "aio/context.hpp"

namespace dscheckpoint::interop {

// The names are those of the folder's entries, sorted. A check throws what is missing.
bool is_trainer_folder(const aio::Path& folder, const std::vector<std::string>& names);
void check_trainer_folder(aio::Context& context, const aio::Path& folder);

// That of one tag.
bool is_deepspeed_folder(const std::vector<std::string>& names);
void check_deepspeed_folder(aio::Context& context, const aio::Path& folder);

} // namespace dscheckpoint::interop
