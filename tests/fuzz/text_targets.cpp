// The parsers of other people's files, and of what users type.
#include "base/text.hpp"
#include "dscheckpoint/dscheckpoint.hpp"
#include "format/json.hpp"
#include "fuzz/target.hpp"
#include "interop/safetensors/safetensors.hpp"
#include "store/s3/xml.hpp"

#include <algorithm>
#include <fnmatch.h>

#define JSON_NO_IO
#include <nlohmann/json.hpp>

namespace dscheckpoint::fuzz {
namespace {

void fuzz_safetensors_length(std::string_view input) {
  const std::uint64_t length = safetensors::parse_header_length(input.substr(0, 256), input.size());
  ensure(input.size() >= 8 && length <= input.size() - 8, "the header lies inside the file");
}

// The input is the size of the tensors' bytes (1 byte) and the header, whose length is then right.
void fuzz_safetensors_header(std::string_view input) {
  const std::size_t data_bytes = take_number(input, 1);
  safetensors::Header header = safetensors::parse_header(input, data_bytes);
  surely([&] {
    std::uint64_t end = 0;
    for (const safetensors::Entry& entry : header.tensors) {
      ensure(entry.offset == end && entry.size_bytes == byte_size(entry.dtype, entry.shape),
             "a tensor follows the one before, and has the size of its shape");
      end += entry.size_bytes;
    }
    ensure(end == data_bytes, "the tensors fill the file");
    const std::string encoded = safetensors::encode_header(header);
    const safetensors::Header again = safetensors::parse_header(encoded.substr(8), data_bytes);
    ensure(again.tensors.size() == header.tensors.size() && again.metadata == header.metadata,
           "a header survives a round trip");
  });
}

void fuzz_shard_index(std::string_view input) {
  const safetensors::WeightMap weights = safetensors::parse_index(input);
  for (const auto& entry : weights) {
    ensure(!entry.second.starts_with('/') &&
               ('/' + entry.second + '/').find("/../") == std::string::npos,
           "an index names nothing outside its folder");
  }
  ensure(surely([&] { return safetensors::parse_index(safetensors::encode_index(weights, 0)); }) ==
             weights,
         "an index survives a round trip");
}

void fuzz_json(std::string_view input) {
  const auto rewrite = [](std::string_view source) {
    return json::Writer().copy(json::Document(source).root()).take();
  };
  const std::string quoted = json::Writer().string(input).take();
  surely([&] {
    const json::Document document(quoted);
    ensure(!is_utf8(input) || document.root().string() == input, "any string can be written");
  });
  const std::string written = rewrite(input);
  ensure(surely([&] { return rewrite(written); }) == written, "JSON survives a round trip");
  const auto parse = [](std::string_view source) {
    return nlohmann::json::parse(source, nullptr, false);
  };
  ensure(parse(input) == parse(written), "another parser reads the same values");
}

void fuzz_size(std::string_view input) {
  const std::uint64_t size = parse_size(input);
  const double number = std::strtod(std::string(input).c_str(), nullptr);
  ensure(static_cast<double>(size) >= number * 0.999 - 1, "a size does not wrap around");
  ensure(size / 2 <= limits::max_total_bytes, "a size is bounded");
}

// The input is a pattern, a line break and a name.
void fuzz_glob(std::string_view input) {
  const std::size_t split = std::min(input.find('\n'), input.size());
  const std::string pattern(input.substr(0, split));
  const std::string name(input.substr(std::min(split + 1, input.size())));
  const bool matched = matches(pattern, name);
  // The C library is the judge where the two agree on the syntax: ASCII, and no sets.
  const bool plain = std::all_of(input.begin(), input.end(), [](unsigned char letter) {
    return letter > 0 && letter < 128 && letter != '[';
  });
  ensure(!plain || matched == (fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0),
         "a glob matches what fnmatch matches");
}

void fuzz_s3_xml(std::string_view input) {
  const std::optional<store::s3::Element> root = store::s3::parse_xml(input);
  if (!root || root->content.find('\r') != std::string::npos) return; // which XML reads as \n
  const auto again = store::s3::parse_xml("<a>" + store::s3::escape_xml(root->content) + "</a>");
  ensure(again && again->content == root->content, "text survives a round trip");
}

} // namespace

std::vector<FuzzTarget> text_targets() {
  const std::string header = R"({"__metadata__":{"format":"pt"},)"
                             R"("a":{"dtype":"F32","shape":[2,1],"data_offsets":[0,8]},)"
                             R"("b":{"dtype":"F4","shape":[2],"data_offsets":[8,9]},)"
                             R"("c":[{"BF16":null},[0],[9,9]]} )";
  return {{"safetensors_length", fuzz_safetensors_length, {std::string("\2\0\0\0\0\0\0\0{}", 10)}},
          {"safetensors_header", fuzz_safetensors_header, {'\x09' + header}},
          {"shard_index",
           fuzz_shard_index,
           {R"({"metadata":{"total_size":8},"weight_map":{"a":"./one.safetensors","b":"c/.d"}})"}},
          {"json", fuzz_json, {R"({"a":[1,-2,3.5e-7,true,null,{}],"\u00e9\ud83d\ude00\n":"é"})"}},
          {"s3_xml", fuzz_s3_xml, {" <?xml version=\"1.0\"?><Error>&lt;<Code>A</Code></Error>"}},
          {"size", fuzz_size, {"4096", "1.5GiB", "5 GB"}},
          {"glob", fuzz_glob, {"h.*.w?ight\nh.10.weight", "[!a-cé]*[]x]\ndé]"}}};
}

} // namespace dscheckpoint::fuzz
