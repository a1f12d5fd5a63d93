#include "interop/numpy/npz_plan.hpp"

#include "base/failure.hpp"
#include "format/json.hpp"
#include "interop/numpy/npy.hpp"

#include <unordered_map>

namespace dscheckpoint::interop {
namespace {

using DescrNodes = std::unordered_map<std::string_view, json::Value>; // by tensor name

// Strings, dates and records are stored as bytes, and only the state tree knows what they are.
void find_descr_nodes(const json::Value& node, DescrNodes& found) {
  if (node.type() == json::Type::array) {
    for (const json::Value& element : node.elements()) find_descr_nodes(element, found);
  }
  if (node.type() != json::Type::object) return;
  const std::vector<json::Member> members = node.members();
  if (members.size() == 2 && members[0].key == "array" && members[1].key == "dtype" &&
      members[0].value.type() == json::Type::string) {
    found.emplace(members[0].value.string(), members[1].value);
    return;
  }
  for (const json::Member& member : members) find_descr_nodes(member.value, found);
}

std::string python_literal(const json::Value& node) {
  if (node.type() == json::Type::string) return numpy::string_literal(node.string());
  if (node.type() == json::Type::whole) return std::to_string(node.whole());
  const bool is_list = node.type() == json::Type::array;
  std::vector<std::string> items;
  for (const json::Value& item : (is_list ? node : node.at("tuple")).elements()) {
    items.push_back(python_literal(item));
  }
  const std::string tuple = numpy::tuple_literal(items);
  return is_list ? "[" + tuple.substr(1, tuple.size() - 2) + "]" : tuple;
}

std::string described_header(const TensorInfo& tensor, const json::Value& descr) {
  std::string header =
      numpy::encode_header(python_literal(descr), {tensor.shape.begin(), tensor.shape.end() - 1});
  const numpy::Type type = numpy::read_header_alone(Region::holding(header)).type;
  if (type.has_objects || type.item_bytes != tensor.shape.back()) {
    malformed("the state tree gives it a dtype of another size");
  }
  return header;
}

std::string array_header(const TensorInfo& tensor, const DescrNodes& descr_nodes) {
  const auto node = descr_nodes.find(tensor.name);
  if (node != descr_nodes.end() && tensor.dtype == DType::u8 && !tensor.shape.empty()) {
    return described_header(tensor, node->second);
  }
  const unsigned bits = element_bits(tensor.dtype);
  if (bits % 8 != 0) {
    refuse(".npz cannot hold {}; select the other tensors", to_string(tensor.dtype));
  }
  const std::string descr = numpy::descr_of(tensor.dtype).value_or(text("|V{}", bits / 8));
  return numpy::encode_header(numpy::string_literal(descr), tensor.shape);
}

} // namespace

OutputFile plan_npz(const Manifest& manifest, const std::string& path,
                    const std::vector<NamedTensor>& tensors, std::vector<std::string>& warnings) {
  const json::Document state(manifest.state.empty() ? std::string_view("null") : manifest.state);
  DescrNodes descr_nodes;
  if (state.root().type() == json::Type::object) {
    if (const auto tree = state.root().find("python")) find_descr_nodes(*tree, descr_nodes);
  }
  OutputFile file{.path = path};
  std::map<DType, std::uint64_t> raw_counts;
  for (const NamedTensor& named : tensors) {
    const TensorInfo& tensor = *named.tensor;
    std::string name = text("{}{}", named.name, numpy::array_extension);
    std::string header = about_tensor(tensor.name, [&] {
      if (name.size() > UINT16_MAX || name.find('\0') != std::string::npos) {
        refuse(".npz cannot hold a name that is so long, or has a NUL");
      }
      return array_header(tensor, descr_nodes);
    });
    if (!numpy::descr_of(tensor.dtype)) ++raw_counts[tensor.dtype];
    file.add_entry(std::move(name), std::move(header), &tensor);
  }
  file.end_zip();
  for (const auto& [dtype, count] : raw_counts) {
    warnings.push_back(
        text("NumPy has no {}, so the .npz holds {} as raw |V{} items, as np.savez does",
             to_string(dtype), counted(count, "tensor"), element_bits(dtype) / 8));
  }
  return file;
}

} // namespace dscheckpoint::interop
