// Runs the feeds from `inlay verify --save-feeds DIR` on stock ONNX Runtime, and writes the outputs
// and the latencies that `inlay verify --captured DIR` judges. docs/deploying.md says how to build it.
//
//   run_feeds ARTIFACT_FOLDER DIR PLUGIN_LIBRARY [PROVIDER_OPTION=VALUE]...

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cctype>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#ifdef __ANDROID__
#include <sys/system_properties.h>
#endif

namespace {

namespace fs = std::filesystem;
using Options = std::unordered_map<std::string, std::string>;

constexpr char kProvider[] = "QNNExecutionProvider";
constexpr int kTimedRuns = 20;

// As much of JSON as feeds.json has, so that a cross-compile needs no other library.
struct Json {
  std::string text;  // of a string, a number or a word such as null
  std::vector<Json> items;
  std::vector<std::string> keys;  // of an object, one for each item

  const Json& operator[](const std::string& key) const {
    auto found = std::find(keys.begin(), keys.end(), key);
    if (found == keys.end()) throw std::runtime_error("feeds.json lacks the key " + key);
    return items[found - keys.begin()];
  }

  Options AsOptions() const {
    Options options;
    for (size_t i = 0; i < keys.size(); ++i) options[keys[i]] = items[i].text;
    return options;
  }
};

char Next(std::istream& in) {
  char next;
  if (!in.get(next)) throw std::runtime_error("feeds.json is cut short");
  return next;
}

// The opening quote has been read. The file is UTF-8, so only control characters are escaped.
std::string ParseString(std::istream& in) {
  static const std::map<char, char> kEscapes = {
      {'b', '\b'}, {'f', '\f'}, {'n', '\n'}, {'r', '\r'}, {'t', '\t'}};
  std::string text;
  for (char next = Next(in); next != '"'; next = Next(in)) {
    if (next == '\\') {
      next = Next(in);
      if (next == 'u') {
        const std::string digits = {Next(in), Next(in), Next(in), Next(in)};
        next = static_cast<char>(std::stoi(digits, nullptr, 16));
      } else if (kEscapes.count(next)) {
        next = kEscapes.at(next);
      }
    }
    text += next;
  }
  return text;
}

Json Parse(std::istream& in) {
  Json value;
  const char first = Next(in >> std::ws);
  if (first == '"') {
    value.text = ParseString(in);
  } else if (first == '[' || first == '{') {
    const char last = first == '[' ? ']' : '}';
    while ((in >> std::ws).peek() != last) {
      if (in.peek() == ',') in.ignore();
      if (first == '{') {
        value.keys.push_back(Parse(in).text);
        Next(in >> std::ws);  // the colon
      }
      value.items.push_back(Parse(in));
    }
    in.ignore();
  } else {
    value.text = first;
    while (std::isalnum(in.peek())) value.text += Next(in);
  }
  return value;
}

const std::map<std::string, ONNXTensorElementDataType> kElements = {
    {"bool", ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL},
    {"float16", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16},
    {"float32", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT},
    {"float64", ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE},
    {"int8", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8},
    {"int16", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16},
    {"int32", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32},
    {"int64", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64},
    {"uint8", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8},
    {"uint16", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16},
    {"uint32", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32},
    {"uint64", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64},
};

Ort::Value ReadInput(const fs::path& folder, const Json& input) {
  std::vector<int64_t> shape;
  for (const Json& size : input["shape"].items) shape.push_back(std::stoll(size.text));
  Ort::AllocatorWithDefaultOptions allocator;
  auto tensor = Ort::Value::CreateTensor(allocator, shape.data(), shape.size(),
                                         kElements.at(input["dtype"].text));
  const fs::path path = folder / input["file"].text;
  const size_t size = tensor.GetTensorSizeInBytes();
  std::ifstream file(path, std::ios::binary);
  if (!file.read(static_cast<char*>(tensor.GetTensorMutableRawData()), size)) {
    throw std::runtime_error(path.string() + " is missing or short");
  }
  return tensor;
}

void Write(const fs::path& path, const char* data, size_t size) {
  std::ofstream file(path, std::ios::binary);
  if (!file.write(data, size).flush()) throw std::runtime_error("cannot write " + path.string());
}

template <typename Values, typename Show>
std::string AsList(const Values& values, Show show) {
  std::string text;
  for (const auto& value : values) text += (text.empty() ? "" : ", ") + show(value);
  return "[" + text + "]";
}

std::string ChipName() {
  std::string name;
#ifdef __ANDROID__
  char model[PROP_VALUE_MAX];
  __system_property_get("ro.soc.model", model);
  name = model;
#else
  std::getline(std::ifstream("/sys/devices/soc0/machine"), name);
#endif
  auto is_unsafe = [](unsigned char each) { return !std::isalnum(each) && each != '-'; };
  name.erase(std::remove_if(name.begin(), name.end(), is_unsafe), name.end());
  return name;
}

// The plugin's NPU, or on x86-64 its emulator.
Ort::ConstEpDevice FindDevice(Ort::Env& env, const fs::path& plugin) {
  env.RegisterExecutionProviderLibrary(kProvider, plugin.native());
  std::vector<Ort::ConstEpDevice> found;
  for (auto device : env.GetEpDevices()) {
    if (device.EpName() != std::string(kProvider)) continue;
    if (device.Device().Type() == OrtHardwareDeviceType_NPU) return device;
    found.push_back(device);
  }
  if (found.empty()) throw std::runtime_error("the plugin finds no NPU here");
  return found.front();
}

void RunFeed(Ort::Session& session, const Json& feed, const fs::path& folder, size_t number,
             bool is_emulated) {
  std::vector<const char*> input_names, output_names;
  std::vector<Ort::Value> inputs;
  for (const Json& input : feed["inputs"].items) {
    input_names.push_back(input["name"].text.c_str());
    inputs.push_back(ReadInput(folder, input));
  }
  const std::vector<std::string> names = session.GetOutputNames();
  for (const std::string& name : names) output_names.push_back(name.c_str());
  auto run = [&] {
    return session.Run(Ort::RunOptions{nullptr}, input_names.data(), inputs.data(), inputs.size(),
                       output_names.data(), output_names.size());
  };

  const std::vector<Ort::Value> outputs = run();  // which also warms the NPU up
  std::vector<double> latencies;
  for (int i = 0; i < (is_emulated ? 1 : kTimedRuns); ++i) {
    const auto start = std::chrono::steady_clock::now();
    run();
    const std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - start;
    latencies.push_back(taken.count());
  }

  const fs::path own = folder / std::to_string(number);
  for (size_t i = 0; i < outputs.size(); ++i) {
    Write(own / ("output_" + std::to_string(i) + ".raw"),
          static_cast<const char*>(outputs[i].GetTensorRawData()),
          outputs[i].GetTensorSizeInBytes());
  }
  auto number_of = [](auto value) { return std::to_string(value); };
  auto shape_of = [&](const Ort::Value& output) {
    return AsList(output.GetTensorTypeAndShapeInfo().GetShape(), number_of);
  };
  const std::string record = std::string("{\"host\": \"") + (is_emulated ? "emulator" : "npu") +
                             "\", \"chip\": \"" + ChipName() +
                             "\", \"shapes\": " + AsList(outputs, shape_of) +
                             ", \"latencies_ms\": " + AsList(latencies, number_of) + "}\n";
  Write(own / "run.json", record.data(), record.size());
}

void RunAll(const fs::path& models, const fs::path& folder, const fs::path& plugin,
            const Options& overrides) {
  std::ifstream file(folder / "feeds.json", std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + (folder / "feeds.json").string());
  const Json index = Parse(file);

  Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  const Ort::ConstEpDevice device = FindDevice(env, plugin);
  const bool is_emulated = device.Device().Type() != OrtHardwareDeviceType_NPU;
  if (is_emulated && index["needs_a_device"].text == "true") {
    throw std::runtime_error("the emulator cannot load this artifact. Run it on a device.");
  }
  Ort::SessionOptions options;
  for (const auto& [key, value] : index["session_entries"].AsOptions()) {
    options.AddConfigEntry(key.c_str(), value.c_str());
  }
  // An artifact with no contexts has no options, and the plugin would take its CPU nodes.
  if (Options settings = index["provider_options"].AsOptions(); !settings.empty()) {
    if (overrides.count("backend_path")) settings.erase("backend_type");
    for (const auto& [key, value] : overrides) settings[key] = value;
    options.AppendExecutionProvider_V2(env, {device}, settings);
  }

  std::map<fs::path, Ort::Session> sessions;
  const std::vector<Json>& feeds = index["feeds"].items;
  for (size_t number = 0; number < feeds.size(); ++number) {
    const fs::path variant = models / fs::u8path(feeds[number]["model"].text);
    auto session = sessions.try_emplace(variant, env, variant.c_str(), options).first;
    RunFeed(session->second, feeds[number], folder, number, is_emulated);
    std::cout << "ran feed " << number + 1 << " of " << feeds.size() << "\n";
  }
}

}  // namespace

int main(int count, char** words) {
  Options overrides;
  bool is_understood = count >= 4;
  for (int i = 4; i < count; ++i) {
    const std::string word = words[i];
    const size_t sign = word.find('=');
    is_understood &= sign != std::string::npos;
    overrides[word.substr(0, sign)] = word.substr(sign + 1);
  }
  if (!is_understood) {
    std::cerr << "usage: run_feeds ARTIFACT_FOLDER DIR PLUGIN_LIBRARY [OPTION=VALUE]...\n";
    return 2;
  }
  try {
    RunAll(words[1], words[2], words[3], overrides);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
  return 0;
}
