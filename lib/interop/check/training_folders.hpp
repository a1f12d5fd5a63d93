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

inline constexpr std::string_view zero_3_advice =
    "ZeRO-3 keeps the weights in the optimizer files of all ranks. To merge them, give the tag's "
    "folder to `dscheckpoint convert`";

// How to get at the tensors of a folder that cannot be read as a whole. Empty if none of its
// entries is named like a model's file.
std::string naming_advice(const std::vector<std::string>& names);

} // namespace dscheckpoint::interop
