// Showing many tensors and values in a few lines, by folding the names that differ only in numbers.
#pragma once

#include "dscheckpoint/audit.hpp"

namespace dscheckpoint::cli {

// A row for each branch and leaf of the dotted names, with its bytes and its count of tensors.
std::vector<std::string> tensor_tree(const std::vector<const TensorInfo*>& tensors);
// A row for each dtype. A tied tensor counts once.
std::vector<std::string> dtype_totals(const std::vector<const TensorInfo*>& tensors);
// "name = value", those nearest to the top first.
std::vector<std::string> folded_values(const std::vector<PlainValue>& values);

} // namespace dscheckpoint::cli
