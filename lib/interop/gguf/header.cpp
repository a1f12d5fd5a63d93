#include "interop/byte_cursor.hpp"
#include "interop/check/bad_download.hpp"
#include "interop/gguf/gguf.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <set>

namespace dscheckpoint::interop::gguf {
namespace {

constexpr std::uint64_t most_header_bytes = std::uint64_t{1} << 30;
constexpr std::uint64_t most_keys = 1 << 16;
constexpr std::uint64_t most_kept_bytes = 256; // of a string

struct ElementType {
  std::uint64_t code;
  std::string_view name;
  std::uint64_t block_elements;
  std::uint64_t block_bytes;
  DType dtype = DType::u8;
};

// ggml's table of types.
constexpr std::array<ElementType, 35> element_types{{
    {0, "F32", 1, 4, DType::f32},
    {1, "F16", 1, 2, DType::f16},
    {2, "Q4_0", 32, 18},
    {3, "Q4_1", 32, 20},
    {6, "Q5_0", 32, 22},
    {7, "Q5_1", 32, 24},
    {8, "Q8_0", 32, 34},
    {9, "Q8_1", 32, 40},
    {10, "Q2_K", 256, 84},
    {11, "Q3_K", 256, 110},
    {12, "Q4_K", 256, 144},
    {13, "Q5_K", 256, 176},
    {14, "Q6_K", 256, 210},
    {15, "Q8_K", 256, 292},
    {16, "IQ2_XXS", 256, 66},
    {17, "IQ2_XS", 256, 74},
    {18, "IQ3_XXS", 256, 98},
    {19, "IQ1_S", 256, 50},
    {20, "IQ4_NL", 32, 18},
    {21, "IQ3_S", 256, 110},
    {22, "IQ2_S", 256, 82},
    {23, "IQ4_XS", 256, 136},
    {24, "I8", 1, 1, DType::i8},
    {25, "I16", 1, 2, DType::i16},
    {26, "I32", 1, 4, DType::i32},
    {27, "I64", 1, 8, DType::i64},
    {28, "F64", 1, 8, DType::f64},
    {29, "IQ1_M", 256, 56},
    {30, "BF16", 1, 2, DType::bf16},
    {34, "TQ1_0", 256, 54},
    {35, "TQ2_0", 256, 66},
    {39, "MXFP4", 32, 17},
    {40, "NVFP4", 64, 36},
    {41, "Q1_0", 128, 18},
    {42, "Q2_0", 64, 18},
}};

// The size of each type of metadata, and whether it is unsigned, signed, a float, a boolean, text
// or an array.
constexpr std::array<std::size_t, 13> value_bytes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
constexpr std::string_view value_kinds = "usususfbtausf";

class HeaderReader {
public:
  HeaderReader(const Region& file, const Poll& poll) : file_(file), in_(file), poll_(poll) {}

  Header run() {
    const std::string start = file_.read_text(0, 512);
    reject_bad_download(start);
    if (in_.take(magic.size()) != magic) malformed("it does not start as a GGUF file does");
    header_.big_endian = in_.big_endian = start.size() > 4 && start[4] == '\0';
    const std::uint64_t version = in_.number(4);
    if (version == 0 || version > 16) malformed("{} is no version of GGUF", version);
    if (version != 2 && version != 3) refuse("GGUF version {} is not supported", version);
    const std::uint64_t tensor_count = take_count("the tensor count", limits::max_tensors);
    for (std::uint64_t left = take_count("the count of keys", most_keys); left > 0; --left) {
      const std::string key = take_name();
      if (auto value = take_value(take_type(), 0)) header_.metadata[key] = std::move(*value);
    }
    std::set<std::string> names;
    while (header_.tensors.size() < tensor_count) {
      const std::string name = take_name();
      if (!names.insert(name).second) malformed("two tensors are named {}", quote(name));
      header_.tensors.push_back(about_tensor(name, [&] { return take_tensor(name); }));
    }
    place_tensors();
    return std::move(header_);
  }

private:
  // No file has more things than bytes.
  std::uint64_t take_count(std::string_view what, std::uint64_t limit) {
    const std::uint64_t count = in_.number(8);
    if (count > in_.left_bytes()) malformed("{} is {}, more than the file can hold", what, count);
    check_limit(what, count, limit);
    check_limit("the size of the header", in_.position(), most_header_bytes);
    if (++step_count_ % 4096 == 0) poll_();
    return count;
  }

  std::string take_name() {
    const std::string_view name =
        in_.take(take_count("the length of a name", limits::max_name_bytes));
    return is_utf8(name) ? std::string(name) : printable(name);
  }

  std::size_t take_type() {
    const std::uint64_t type = in_.number(4);
    if (type >= value_bytes.size()) malformed("{} is no type of a value", type);
    return type;
  }

  std::string take_number(std::size_t type) {
    const std::size_t size = value_bytes.at(type);
    const std::uint64_t bits = in_.number(size);
    const std::size_t unused = 64 - 8 * size;
    switch (value_kinds[type]) {
    case 's': return std::to_string(static_cast<std::int64_t>(bits << unused) >> unused);
    case 'b': return bits != 0 ? "true" : "false";
    case 'f':
      return size == 8 ? text("{}", std::bit_cast<double>(bits))
                       : text("{}", std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
    default: return std::to_string(bits);
    }
  }

  std::optional<std::string> take_value(std::size_t type, unsigned depth) {
    if (value_bytes.at(type) > 0) return take_number(type);
    if (value_kinds[type] == 't') {
      const std::uint64_t size = take_count("the length of a string", most_header_bytes);
      if (depth == 0 && size <= most_kept_bytes) return printable(in_.take(size));
      in_.skip(size);
      return std::nullopt;
    }
    check_limit("the nesting of arrays", depth, 8);
    const std::size_t inner = take_type();
    const std::uint64_t count = take_count("the length of an array", most_header_bytes);
    in_.skip(count * value_bytes.at(inner));
    for (std::uint64_t i = 0; value_bytes.at(inner) == 0 && i < count; ++i)
      take_value(inner, depth + 1);
    return std::nullopt;
  }

  Tensor take_tensor(const std::string& name) {
    Tensor tensor{name};
    const std::uint64_t rank = in_.number(4);
    if (rank > limits::max_rank) malformed("it has {} dimensions", rank);
    tensor.shape.resize(rank);
    for (std::size_t axis = rank; axis-- > 0;) tensor.shape[axis] = in_.number(8);
    const std::uint64_t code = in_.number(4);
    tensor.offset = in_.number(8);
    const auto type = std::ranges::find(element_types, code, &ElementType::code);
    if (type == element_types.end()) {
      header_.unknown_type =
          text("tensor {} has the GGUF type {}, which is not known", quote(name), code);
      tensor.size_bytes = unknown_size;
      return tensor;
    }
    tensor.dtype = type->dtype;
    if (type->block_elements > 1) {
      tensor.quantization = type->name;
      if (rank == 0 || tensor.shape.back() % type->block_elements != 0 ||
          tensor.shape.back() > limits::max_total_bytes) {
        malformed("its rows are not whole blocks of its type");
      }
      tensor.shape.back() = tensor.shape.back() / type->block_elements * type->block_bytes;
    }
    tensor.size_bytes = amending([&] { return byte_size(tensor.dtype, tensor.shape); },
                                 [](Fault& fault) { fault.kind = ErrorKind::damaged; });
    return tensor;
  }

  [[nodiscard]] std::uint64_t alignment() const {
    const auto found = header_.metadata.find("general.alignment");
    if (found == header_.metadata.end()) return 32;
    const std::uint64_t value = std::strtoull(found->second.c_str(), nullptr, 10);
    if (!std::has_single_bit(value) || value > UINT32_MAX) {
      malformed("its alignment is {}", quote(found->second));
    }
    return value;
  }

  // PrismML's fork of llama.cpp gives the code of Q2_0 to blocks of 128 elements in 34 bytes, where
  // ggml needs 36. Such a file is sound, but only the distances between its tensors show that.
  void forget_other_q2_0(std::uint64_t unit) {
    std::vector<Tensor>& tensors = header_.tensors;
    const auto has_other_size = [&](const Tensor& tensor, const Tensor& next) {
      const std::uint64_t room = next.offset - tensor.offset;
      return tensor.quantization == "Q2_0" && room < tensor.size_bytes &&
             room == round_up(tensor.size_bytes / 36 * 34, unit);
    };
    if (std::ranges::adjacent_find(tensors, has_other_size) == tensors.end()) return;
    header_.unknown_type =
        "its Q2_0 tensors have the blocks of a fork of ggml, which are not known";
    for (Tensor& tensor : tensors) {
      if (tensor.quantization == "Q2_0") tensor.size_bytes = unknown_size;
    }
  }

  void place_tensors() {
    std::vector<Tensor>& tensors = header_.tensors;
    const std::uint64_t unit = alignment();
    const std::uint64_t start = round_up(in_.position(), unit);
    for (Tensor& tensor : tensors) {
      if (tensor.offset % unit != 0 || tensor.offset > limits::max_total_bytes) {
        malformed("tensor {} cannot lie at offset {}", quote(tensor.name), tensor.offset);
      }
      tensor.offset += start;
    }
    std::ranges::stable_sort(
        tensors, {}, [](const Tensor& each) { return std::pair(each.offset, each.size_bytes); });
    forget_other_q2_0(unit);
    Fault cut{.kind = ErrorKind::damaged, .offset = file_.size_bytes};
    std::uint64_t end = 0;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      Tensor& tensor = tensors[i];
      if (tensor.offset < end)
        malformed("tensor {} overlaps the one before it", quote(tensor.name));
      if (tensor.size_bytes == unknown_size) {
        const std::uint64_t next =
            i + 1 < tensors.size() ? tensors[i + 1].offset : file_.size_bytes;
        tensor.size_bytes = std::max(next, tensor.offset) - tensor.offset;
        tensor.shape = {tensor.size_bytes};
      }
      end = tensor.offset + tensor.size_bytes;
      if (end > file_.size_bytes) cut.tensors.push_back(tensor.name);
    }
    if (cut.tensors.empty()) return;
    cut.cause = text("the file is truncated: it has {} of its {} bytes", file_.size_bytes, end);
    cut.bytes_expected = end - file_.size_bytes;
    throw Error(std::move(cut));
  }

  static constexpr std::uint64_t unknown_size = UINT64_MAX;

  const Region& file_;
  ByteCursor in_;
  const Poll& poll_;
  Header header_;
  std::uint64_t step_count_ = 0;
};

} // namespace

Header read_header(const Region& file, const Poll& poll) { return HeaderReader(file, poll).run(); }

} // namespace dscheckpoint::interop::gguf
