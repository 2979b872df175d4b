//! Finds the images in a list file, or in Kubernetes YAML or JSON.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::cache::Image;

const CONTAINER_LISTS: [&str; 3] = ["containers", "initContainers", "ephemeralContainers"];
/// What is reported or merely stored under these keys is not what gets pulled.
const IGNORED_KEYS: [&str; 6] = ["status", "annotations", "labels", "data", "stringData", "openAPIV3Schema"];

#[derive(Default)]
pub struct ImageList {
    /// Each once, in the order found.
    pub images: Vec<Image>,
    /// What should have been an image and is not, and why.
    pub malformed: Vec<String>,
}

pub fn parse_images(text: &str) -> Result<ImageList> {
    let lines = (1..).zip(text.lines().map(without_comment)).filter(|(_, line)| !line.is_empty());
    let mut list = ImageList::default();
    if text.trim_start().starts_with(['{', '['])
        && let Ok(documents) = serde_json::Deserializer::from_str(text).into_iter().collect::<Result<Vec<Value>, _>>()
    {
        documents.iter().for_each(|document| list.search_document(document));
    } else if lines.clone().any(|(_, line)| is_structured(line)) {
        for document in serde_norway::Deserializer::from_str(text) {
            list.search_document(
                &Value::deserialize(document).context("it looks like YAML or JSON, but is not valid")?,
            );
        }
    } else {
        for (number, line) in lines {
            // `kubectl -o jsonpath` puts them all on one line.
            for word in line
                .split([' ', '\t', ',', ';'])
                .map(|word| word.trim_matches(['"', '\'']))
                .filter(|word| !word.is_empty())
            {
                list.add(word, &format!("line {number}"));
            }
        }
    }
    Ok(list)
}

impl ImageList {
    pub fn add(&mut self, text: &str, place: &str) {
        match text.trim().parse() {
            Ok(image) if self.images.contains(&image) => {}
            Ok(image) => self.images.push(image),
            Err(problem) => self.malformed.push(format!("{place}: {problem}")),
        }
    }

    fn search_document(&mut self, document: &Value) {
        let items = document.as_array().into_iter().flatten();
        items.filter_map(Value::as_str).for_each(|image| self.add(image, "the list"));
        self.search(document, false);
    }

    fn search(&mut self, value: &Value, is_container: bool) {
        value.as_array().into_iter().flatten().for_each(|item| self.search(item, is_container));
        for (key, field) in
            value.as_object().into_iter().flatten().filter(|(key, _)| !IGNORED_KEYS.contains(&key.as_str()))
        {
            // An image volume names its image one level down.
            match field
                .as_str()
                .or(field["reference"].as_str())
                .filter(|image| key == "image" && !image.trim().is_empty())
            {
                Some(image) if is_container => self.add(image, "a container"),
                // Operators' resources have such fields too, but so do things that are no container image.
                Some(image) if image.contains(['/', ':']) && image.parse::<Image>().is_ok() => {
                    self.add(image, "a field")
                }
                _ => self.search(field, CONTAINER_LISTS.contains(&key.as_str())),
            }
        }
    }
}

fn without_comment(line: &str) -> &str {
    line.split('#').next().unwrap_or_default().trim()
}

/// No image's name has a colon at its end or before a space.
fn is_structured(line: &str) -> bool {
    line.starts_with(['{', '[', '-'])
        || line
            .split_once(':')
            .is_some_and(|(key, rest)| !key.contains('/') && (rest.is_empty() || rest.starts_with(' ')))
}
