//! The bar chart of nookmq's speedup over each peer, on a logarithmic scale.

use crate::common::measurements::{Metric, format_three_digits};
use crate::common::results::{Ratio, WorkloadResult};
use std::fmt::{self, Write};

const WIDTH: f64 = 900.0;
const PLOT_LEFT: f64 = 290.0;
const PLOT_RIGHT: f64 = 830.0;
const PLOT_TOP: f64 = 70.0;
const ROW_HEIGHT: f64 = 19.0;
const TICKS: [f64; 5] = [0.1, 1.0, 10.0, 100.0, 1000.0];
const NOOKMQ_COLOR: &str = "#2a6fb0";
const PEER_COLOR: &str = "#d9822b";

fn get_x_coordinate(speedup: f64) -> f64 {
    let [min, .., max] = TICKS;
    let fraction = (speedup.clamp(min, max) / min).log(max / min);
    (PLOT_LEFT + (PLOT_RIGHT - PLOT_LEFT) * fraction).round()
}

/// Returns a ratio that is above 1 when nookmq is better.
fn compute_speedup(ratio: &Ratio) -> f64 {
    match ratio.metric {
        Metric::Rate => ratio.nookmq_value / ratio.reference_value,
        _ => ratio.reference_value / ratio.nookmq_value,
    }
}

pub fn render_chart(workloads: &[WorkloadResult]) -> Result<String, fmt::Error> {
    let rows: Vec<_> = workloads
        .iter()
        .flat_map(|workload| workload.ratios.iter().map(move |ratio| (workload, ratio)))
        .filter(|(workload, ratio)| {
            workload.get_best_median(&ratio.reference, ratio.metric).is_some()
        })
        .collect();
    let bottom = PLOT_TOP + ROW_HEIGHT * rows.len() as f64;
    let mut svg = String::new();
    writeln!(
        svg,
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {}" font-family="sans-serif" font-size="12" fill="#222">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="22" font-size="15" font-weight="bold">nookmq relative to each peer</text>
<text x="12" y="40">Above 1× (blue) nookmq is better. Below 1× (orange) the peer is better.</text>"##,
        bottom + 12.0
    )?;
    for tick in TICKS {
        let x = get_x_coordinate(tick);
        let label_y = PLOT_TOP - 6.0;
        writeln!(svg, r##"<path d="M{x} {PLOT_TOP}V{bottom}" stroke="#ccc"/>"##)?;
        writeln!(svg, r#"<text x="{x}" y="{label_y}" text-anchor="middle">{tick}×</text>"#)?;
    }
    let start_x = get_x_coordinate(1.0);
    for (index, (workload, ratio)) in rows.iter().enumerate() {
        let bar_y = PLOT_TOP + ROW_HEIGHT * index as f64 + 3.0;
        let label_y = bar_y + 11.0;
        let speedup = compute_speedup(ratio);
        let end_x = get_x_coordinate(speedup);
        let color = if speedup >= 1.0 { NOOKMQ_COLOR } else { PEER_COLOR };
        writeln!(
            svg,
            r#"<text x="12" y="{label_y}">{}</text>
<text x="60" y="{label_y}">{} vs. {}</text>
<path d="M{start_x} {bar_y}H{end_x}v13H{start_x}z" fill="{color}"/>
<text x="{}" y="{label_y}">{}×</text>"#,
            workload.name,
            ratio.metric.label(),
            ratio.reference,
            end_x.max(start_x) + 6.0,
            format_three_digits(speedup)
        )?;
    }
    Ok(svg + "</svg>\n")
}
